# Sentiment of English sentences; 67M parameters.
name: distilbert_sst2
source: distilbert/distilbert-base-uncased-finetuned-sst-2-english
