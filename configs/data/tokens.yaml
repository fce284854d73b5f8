# Token files, or a folder that `ftgpt prepare` made: data=tokens data.path=FILE, FOLDER or 'GLOB'.
source: tokens
