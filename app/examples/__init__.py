"""The tutorial's quiz. A language model wrote its questions and references for this project; no person checked them."""
