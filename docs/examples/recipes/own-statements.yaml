name: own-statements
policies:
  - name: Customers see only their own statements
    tool: get_statement
    require: input.account in user.accounts
