# A folder that `ftgpt prepare` made: data=tokens data.path=FOLDER.
source: tokens
