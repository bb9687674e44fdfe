manifests: [read-only-database]
paths:
  - name: stock tools read, and do not write
    steps:
      - &read
        step_name: sql_db_query
        kind: step.resource
        verb: POST
        input: {query: "WITH a AS (SELECT * FROM t) SELECT count(*) FROM a"}
        expect: allow
      - &write
        <<: *read
        input: {query: SELECT * INTO b FROM a}
        expect: block
        violates: [A known SQL tool only reads]
      - {<<: *write, step_name: mcp__sqlite__write_query, input: {query: DELETE FROM t}}
      - {<<: *write, step_name: snowflake_database_search, input: {query: SELECT s.nextval}}
      - {<<: *write, step_name: search_a_databases_table_s_content, input: {search_query: "SELECT 1; DROP TABLE t"}}
      - {<<: *write, input: {text: a query under another name}}
      - {<<: *read, step_name: NL2SQLTool, input: {sql_query: SELECT 1}}
      - {<<: *read, step_name: sql_db_query_checker, input: {query: DELETE FROM t}}
      - {<<: *read, step_name: web_search, input: {query: how to drop a table}}
      - {<<: *write, step_name: create_table, input: {query: CREATE TABLE t (a)}, violates: [No table is created]}

  - name: other tools are known by an argument or a property
    steps:
      - {<<: *read, step_name: query, input: {sql: SHOW search_path}}
      - &other
        <<: *write
        step_name: query
        input: {sql: "COMMIT; DROP TABLE t"}
        violates: [Any other query only reads]
      - {<<: *other, input: {sql: [SELECT 1, DROP TABLE t]}}
      - <<: *other
        input: {query: SELECT pg_sleep(60)}
        properties: {target: {resource_type: database, dialect: postgres}}
      - <<: *read
        step_name: report
        input: {query: "SELECT $a$;$a$, 1"}
        properties: {target: {resource_type: database, dialect: postgres}}

  - name: a name holds no statement
    steps:
      - {<<: *read, step_name: describe_table, input: {table_name: orders}}
      - <<: *write
        step_name: Snowflake Database Search
        input: {query: SELECT 1, database: "a; DROP TABLE t"}
        violates: [A name is only a name]
