"""Several replicas behind one tokenizer manager, to which they look like one scheduler and one detokenizer."""
