# Named entities in English (people, organisations, places, others); 108M parameters.
name: bert_ner
source: dslim/bert-base-NER
