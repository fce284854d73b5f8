# Your own text: data=text data.path=FILE, FOLDER or 'GLOB'.
source: text
