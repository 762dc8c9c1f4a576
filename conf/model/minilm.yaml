# Sentence embeddings; 23M parameters.
name: minilm
source: sentence-transformers/all-MiniLM-L6-v2
