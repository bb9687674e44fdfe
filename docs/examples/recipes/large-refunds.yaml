name: large-refunds
policies:
  - name: Refunds over 200 need a manager
    tool: refund
    require: input.amount <= 200
    then: ask
    approvers: managers
