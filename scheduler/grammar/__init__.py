"""Structured output, on llguidance.

A short grammar can take minutes and gigabytes, and a thread can be neither stopped nor limited. So all of that work is
done in processes, beside the steps. They fork from each other, and so share what is already built:

    the tokenizer's process -> one for each cached grammar -> one for each running choice
"""
