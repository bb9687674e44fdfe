name: administrators
policies:
  - name: Only administrators delete accounts
    tool: delete_account
    require: user.role == "admin"
