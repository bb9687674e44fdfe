name: read-only-queries
policies:
  - name: Queries only read
    tool: query
    require: sql(input.sql, "postgres").read_only
