name: small-refunds
policies:
  - name: A refund is at most 1,000
    tool: refund
    require: input.amount <= 1000
