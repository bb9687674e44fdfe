name: read-only-database
description: >-
  Lets an agent query a database, and change nothing in it. It knows the SQL tools of crewai-tools,
  LangChain and the reference MCP servers, and any tool with an argument named sql or sql_query.
  It needs to be told: target.resource_type: database on any other tool that takes a query, and if
  you can, target.dialect (postgres, mysql and so on). Without that, a query must be read-only
  however a database may read it. It cannot see what a view or a column's function does, so give
  the agent a read-only account too.

define:
  has_target: type(properties.?target.orValue(null)) == map
  is_database: has_target && properties.target.?resource_type.orValue("") == "database"
  dialect: 'has_target ? properties.target.?dialect.orValue("") : ""'
  sql_arguments: "[?input.?sql, ?input.?sql_query, ?input.?sql_statement].filter(q, q != null)"
  other_arguments: "[?input.?query, ?input.?queries, ?input.?search_query, ?input.?statement,
    ?input.?statements].filter(q, q != null)"
  # An argument holds one query, or a list of them.
  queries: (sql_arguments + other_arguments).flatten()
  only_reads: >-
    size(queries) > 0
    && queries.all(q, dialect == "" ? sql(q).read_only : sql(q, dialect).read_only)

policies:
  - name: A known SQL tool only reads
    description: One statement, with no write, lock, setting, file or unknown function.
    tool:
      # crewai-tools
      - NL2SQLTool
      - Snowflake Database Search
      - Databricks SQL Query
      - search_a_database*_table_s_content
      # LangChain's SQL and Spark SQL toolkits
      - sql_db_query
      - query_sql_db
      # MCP servers, whose name a client may put first. PostgreSQL's `query` has the argument sql.
      - read_query
      - "*_read_query"
      - write_query
      - "*_write_query"
      # Common elsewhere
      - "*execute_sql"
      - "*run_sql"
      - "*sql_query"
      - query_database
    require: only_reads

  - name: Any other query only reads
    description: One statement, with no write, lock, setting, file or unknown function.
    kind: [step.resource, step.exec, step.self, step.unknown]
    when: >-
      size(sql_arguments) > 0
      || (is_database && (step.verb != "GET" || size(other_arguments) > 0))
    require: only_reads

  - name: No table is created
    tool: [create_table, "*_create_table"]
    when: has(input.query)

  - name: A name is only a name
    description: These tools write it into a statement of their own.
    tool: ["*describe_table", Snowflake Database Search]
    require: >-
      [?input.?table_name, ?input.?database, ?input.?snowflake_schema].all(name,
        name == null || name.matches(r'^([\pL\pN_$. -]|"[\pL\pN_$. -]*")*$'))
