# Extractive question answering, with unanswerable questions; 124M parameters.
name: roberta_squad2
source: deepset/roberta-base-squad2
