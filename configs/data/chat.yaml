# Conversations in JSON, Parquet or a saved dataset. The loss counts only the assistant's turns.
source: chat
