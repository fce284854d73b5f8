"""The application: it joins `ft`, `data` and `gpt` to Hydra's configs and a command line."""
