# A run of two million tokens. In its last tenth the mix anneals toward books and maths. Write e12 for e6 to scale it.
graph: pretrain
tokenizer: openai-community/gpt2
seq_len: 512
batch_size: [[0, 2], [2e5, 8]]
holdout: 2
allow_changes: [files]
lanes: 24  # A multiple of each world size that the run may use: 1, 2, 3, 4, 6, 8, 12 or 24.
max_tokens: 2e6
data:
  web:
    data: data/web
    weight: [[1.8e6, 0.70], [2e6, 0.20]]
    max_epochs: 1
  code:
    data: data/code
    weight: 0.15
  papers:
    data: data/papers
    weight: 0.10
  books:
    data: data/books
    weight: [[1.8e6, 0.05], [2e6, 0.35]]
    max_epochs: 4
  maths:  # Small and good, so it is kept for the end.
    data: data/maths
    weight: [[1.8e6, 0], [1.8e6, 0.10], [2e6, 0.20]]
    max_epochs: 6
