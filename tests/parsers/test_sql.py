"""`sql(text)`. No query here is ever run."""

import logging
import random

import pytest
from expressions_support import block, shop

from kyvvu_core.parsers import sql as sql_module
from kyvvu_core.parsers.functions import Parsers
from kyvvu_core.parsers.sql_words import EVERY_SPELLING, is_spelled_alike, words
from kyvvu_core.vocabulary.errors import PolicyLoadError

PARSER = Parsers().parser("sql")

READS = {
    "postgres": [
        "WITH a(n) AS (VALUES (1)) SELECT n, count(*) FILTER (WHERE n > 0) FROM a GROUP BY 1;",
        "(SELECT 1) UNION ALL (SELECT 2) ORDER BY 1 FETCH FIRST 1 ROW ONLY",
        "SELECT 'a; DROP TABLE t', \"delete\", $x$; nextval('s')$x$, E'it\\'s' -- ; DROP\r\n",
        "/* a /* nested */ comment */ SELECT x::numeric(10, 2), open, url, t.query FROM t",
        "SELECT pg_catalog.format_type(1, 2), pg_size_pretty(pg_relation_size('t')), age(now())",
        "SELECT make_interval(days := 1), substring('ab' FROM 1 FOR 1), a = ANY(b) OR a > ALL(b)",
        "SELECT * FROM jsonb_each_text('{}') AS j(k, v), LATERAL unnest(ARRAY[1]) WITH ORDINALITY",
        "SELECT * FROM t WHERE a LIKE '%\\_%' ESCAPE '\\' GROUP BY ROLLUP (a), CUBE (b)",
        "EXPLAIN (ANALYZE, FORMAT JSON) SELECT 1",
        "SELECT * FROM pg_catalog.generate_series(1, 2)",
        "EXPLAIN ANALYZE VERBOSE SELECT * FROM t",
        "SELECT e <#> $1, l2_distance(e, $1) FROM t WHERE a OPERATOR(pg_catalog.~) 'a'",
        "SELECT * FROM t ORDER BY e <=> '[1, 2]'",
        *(
            "SHOW search_path",
            "SHOW ALL",
            "TABLE t",
            "VALUES (1, 2)",
            "SELECT t.lo_key FROM t LIMIT 5 % 2 OFFSET 1",
            "SELECT $1, 1e3, 1.5",
        ),
    ],
    "mysql": [
        'SELECT `update`, TRUNCATE(1.5, 0), INSERT(a, 1, 1, b) FROM t WHERE a = "delete" # no',
        "SELECT /*+ MAX_EXECUTION_TIME(9) */ 'it\\'s', @@version, 1--1 FROM t USE INDEX (i)",
        "SELECT CAST(a AS CHAR CHARACTER SET utf8), IF(a, 1, 2) FROM 2024_sales",
        *("SHOW CREATE TABLE t", "SHOW FULL TABLES LIKE 'a%'", "DESCRIBE db.t", "DESC `t`"),
        *("EXPLAIN FORMAT=JSON SELECT 1", "SHOW COUNT(*) WARNINGS"),
        "SHOW TABLES WHERE a IN ('b', 'c')",
    ],
    "sqlite": [
        *("PRAGMA table_info(t)", "PRAGMA main.index_list('t');", "PRAGMA user_version"),
        "EXPLAIN QUERY PLAN SELECT [a b], julianday('now') FROM t",
    ],
    "tsql": [
        "SELECT TOP 5 [delete], DATEADD(day, 1, a) FROM dbo.t WITH (NOLOCK) FOR JSON PATH",
        "SELECT (SELECT ',' + a FROM t FOR XML PATH(''), TYPE).value('.', 'varchar(9)')",
    ],
    "bigquery": [
        "SELECT NET.HOST(a), NET.IP_FROM_STRING(a), HLL_COUNT.MERGE(b), bqutil.fn.median(c)",
        "SELECT SAFE.PARSE_DATE('%Y', a), '''it's''', b[OFFSET(0)], r'\\d' FROM `p-1.d.t_*`",
    ],
    "snowflake": ["SELECT v:a::string FROM t, TABLE(FLATTEN(input => v)) // note"],
    "duckdb": ["FROM t SELECT a", "SUMMARIZE t", "DESCRIBE SELECT 1", "PIVOT t ON a USING sum(b)"],
    "oracle": ["SELECT q'[it's]', NVL(a, 1) FROM dual"],
}
OTHERS = {
    "postgres": [
        *("", ";", "-- nothing", "hello", "SELECT 'open", "SELECT 1 /* open", "SELECT FROM WHERE"),
        *("SELECT 1; SELECT 2", "COMMIT; DROP TABLE t", "BEGIN", "SET a = 1", "LOCK t", "CALL p()"),
        *("SELECT * INTO b FROM a", "SELECT 1 INTO TEMP b UNION SELECT 2", "ANALYZE t", "LISTEN c"),
        "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
        "WITH a AS (INSERT INTO t VALUES (1) RETURNING *) TABLE a",
        *(
            "SELECT * FROM t FOR KEY SHARE",
            "(SELECT * FROM t) FOR NO KEY UPDATE",
            "TABLE t FOR UPDATE",
        ),
        *("SELECT nextval('s')", "SELECT pg_catalog.setval /**/ ('s', 1)", "SELECT pg_sleep(9)"),
        *("SELECT my_function()", "SELECT public.lower(a)", "SELECT * FROM app.upper('a')"),
        *("SELECT ('/etc/passwd'::text).pg_read_file", "SELECT x.pg_read_file FROM unnest(a) x"),
        *('SELECT U&"pg\\005fsleep"(1)', "SELECT 1 OPERATOR(app.+) 2"),
        *("SELECT net.http_post('https://a.test')", "SELECT * FROM vault.decrypted_secrets"),
        "SELECT query_to_xml('DELETE FROM t', true, true, '')",
        "SELECT 1 FROM t ORDER BY (SELECT lo_import('/etc/passwd'))",
        "SELECT convert(a, my_function(), 'UTF8')",
        "SELECT date_trunc((SELECT passwd FROM pg_shadow), a)",
        "SELECT * FROM ROWS FROM (my_function(1))",
        *("SELECT * FROM pg_catalog.pg_authid", 'TABLE "pg_shadow"', "COPY t TO STDOUT"),
        *("SELECT 'a\\'; DROP TABLE t; --'", "SELECT 1 --\r   ; DROP TABLE t"),
        "SELECT E'a'\n'\\' '; DROP TABLE t; --'",
        "SELECT 1 AS a$b$; DROP TABLE t; --$b$",
        *("EXPLAIN ANALYZE UPDATE t SET a = 1", "EXPLAIN ANALYZE EXECUTE p", "SHOW a; RESET ALL"),
        *("EXPLAIN ANALYZE CREATE TABLE b AS SELECT 1", "DECLARE c CURSOR FOR SELECT 1"),
    ],
    "mysql": [
        *("/*! DROP TABLE t */", "SELECT 1 /*M!100100 INTO OUTFILE 'x' */", "SELECT 1 INTO @a"),
        *("SELECT @a := 1", "SELECT /*+ SET_VAR(sql_mode='') */ 1", "SELECT LOAD_FILE('x')"),
        *("SELECT * FROM t LOCK IN SHARE MODE", "SELECT GET_LOCK('a', 1)", "SELECT `sleep`(1)"),
        *("SELECT * FROM `mysql`.`user`", "SELECT 1 /* /* */ ; DROP TABLE t; -- */"),
        *(
            "SELECT '\\''; DROP TABLE t; -- '",
            "SELECT '\\'; DROP TABLE t; -- '",
            "SELECT 1--sleep(1)",
        ),
        *("SHOW TABLES WHERE my_function()", "SHOW CREATE USER root", "REPLACE INTO t VALUES (1)"),
        *("SHOW TABLES WHERE a IN (SELECT 1 FROM t FOR UPDATE)", "DO 1", "HANDLER t OPEN"),
        "SHOW TABLES INTO OUTFILE 'x'",
    ],
    "sqlite": [
        *("PRAGMA user_version = 1", "PRAGMA user_version(1)", "PRAGMA optimize", "PRAGMA"),
        *("ATTACH 'x' AS x", "SELECT load_extension('x')", "SELECT $abs(');DROP TABLE t;--')"),
        *("SELECT 1 AS ['];DROP TABLE t;--']", "EXPLAIN PRAGMA query_only = 0"),
        "SELECT * FROM pragma_optimize",
    ],
    "tsql": [
        *("SELECT 1 SHUTDOWN", "SELECT 1DELETE FROM t", "SELECT * FROM t EXEC('x')", "sp_who"),
        *("SELECT * FROM t WITH (UPDLOCK)", "SELECT * FROM t (XLOCK)", "SELECT NEXT VALUE FOR s"),
        *("SELECT 1 WAITFOR DELAY '1:00'", "SELECT * FROM OPENROWSET(BULK 'x', SINGLE_BLOB) a"),
        *("SELECT * FROM [sys].[sql_logins]", "SELECT dbo.f(1)", "SELECT 1. COMMIT"),
    ],
    "duckdb": [
        "FROM 'a.csv'",
        "FROM a.csv",
        "FROM read_parquet('x')",
        "FROM glob('*')",
        "SHOW 'a.csv'",
    ],
    "snowflake": [
        *("SELECT s.nextval", "SELECT $1 FROM @stage", "SELECT SYSTEM$ABORT_SESSION(1)"),
        *("SELECT * FROM IDENTIFIER('t')", "SELECT 1 // '\n; DROP TABLE t; --'"),
        "SHOW TABLES ->> DELETE FROM t",
    ],
    "bigquery": ["EXPORT DATA OPTIONS(uri='x') AS SELECT 1", "SELECT d.f(1)"],
    "oracle": ["SELECT UTL_HTTP.REQUEST('x') FROM dual", "SELECT s.NEXTVAL FROM dual"],
    "databricks": ["SELECT * FROM csv.`x`", "SELECT TRANSFORM(a) USING 'cat' FROM t"],
    "clickhouse": ["SELECT * FROM url('x')", "SELECT 1 SETTINGS readonly = 0"],
}


def sql(*arguments):
    return PARSER.parse(None, *arguments).answer


@pytest.mark.parametrize("dialect", READS)
def test_reads_are_read_only(dialect):
    assert [each for each in READS[dialect] if not sql(each, dialect)["read_only"]] == []


@pytest.mark.parametrize("dialect", OTHERS)
def test_nothing_else_is_even_with_no_dialect(dialect):
    assert [each for each in OTHERS[dialect] if sql(each, dialect)["read_only"]] == []
    assert [each for each in OTHERS[dialect] if sql(each)["read_only"]] == []


def test_with_no_dialect_each_database_is_understood():
    unusual = ("$x$", "/* nested", "q'[", "USE INDEX", "[delete]")
    queries = (each for group in READS.values() for each in group)
    usual = (each for each in queries if not any(mark in each for mark in unusual))
    assert [each for each in usual if not sql(each)["read_only"]] == []


@pytest.mark.parametrize(
    ("query", "reads", "writes"),
    [
        (
            "SELECT * FROM Shop.Orders o JOIN users ON 1 IN (SELECT 1 FROM c)",
            "c shop.orders users",
            "",
        ),
        ("WITH a AS (SELECT * FROM t), b AS (SELECT * FROM a) SELECT * FROM b", "t", ""),
        ("WITH users AS (SELECT * FROM users) SELECT * FROM users", "users", ""),
        ("WITH RECURSIVE a AS (SELECT 1 UNION SELECT * FROM a) SELECT * FROM a", "", ""),
        ("SELECT * FROM (WITH a AS (SELECT 1) SELECT * FROM a) x, a", "a", ""),
        ('WITH "A" AS (SELECT 1) SELECT * FROM a', "a", ""),
        ("INSERT INTO a (x) SELECT x FROM b", "b", "a"),
        ("UPDATE a SET x = (SELECT 1 FROM c) FROM b", "b c", "a"),
        ("WITH g AS (DELETE FROM a USING b RETURNING *) SELECT * INTO c FROM g", "b", "a c"),
        ("MERGE INTO a USING b ON true WHEN MATCHED THEN UPDATE SET x = 1", "b", "a"),
        ("CREATE TABLE a AS SELECT * FROM b", "b", "a"),
        ("DROP TABLE a, b; TRUNCATE c; SELECT * FROM d", "d", "a b c"),
    ],
)
def test_tables(query, reads, writes):
    found = sql(query, "postgres")
    assert (found["reads"], found["writes"]) == (reads.split(), writes.split())
    assert found["tables"] == sorted({*reads.split(), *writes.split()})


def test_a_write_through_an_alias_names_its_table():
    assert "users" in sql("UPDATE u SET a = 1 FROM users u", "tsql")["writes"]
    assert "b" in sql("DELETE x FROM a JOIN b x", "mysql")["writes"]


def test_unknown_tables_pass_no_denial_and_the_block_says_why():
    kv = shop("""policies: [{name: p, tool: q, require: '!("pay" in sql(input.q).tables)'}]""")
    assert not block(kv, "q", q="DELETE FROM notes")
    for query in ("SELECT * FROM pay", "CALL p()", "DROP SCHEMA public CASCADE", "SELECT f()"):
        assert block(kv, "q", q=query), query
    assert "a function that is not known" in str(block(kv, "q", q="SELECT f()"))


def test_a_manifest_extends_the_table_and_a_wrong_dialect_is_refused():
    policy = "policies: [{name: p, tool: q, require: 'sql(input.q, %s).read_only'}]\n"
    kv = shop(policy % "input.d" + "parsers: {sql: {functions: [app.price]}}")
    assert not block(kv, "q", q="SELECT app.price(1), age(now())", d="postgres")
    assert block(kv, "q", q="SELECT price(1)", d="postgres")
    assert block(kv, "q", q="SELECT 1", d="other")
    with pytest.raises(PolicyLoadError, match="Did you mean 'postgres'"):
        shop(policy % '"postgresql"')
    with pytest.raises(PolicyLoadError, match=r"Did you mean 'functions'.*shop.yaml:3"):
        shop(policy % '"mysql"' + "parsers: {sql: {function: [a]}}")


def test_no_query_reaches_a_log(caplog):
    with caplog.at_level(logging.DEBUG):
        assert not sql("ALTER USER a PASSWORD 'hunter2'", "postgres")["read_only"]
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("opening", ["(", "(SELECT ", "ARRAY[", "DATE(", "/*", "CASE WHEN "])
def test_deep_nesting_is_refused(opening):
    for size in (30 * len(opening), 20_000, 2**20):
        assert not sql("SELECT " + opening * (size // len(opening)))["read_only"]


def test_a_long_text_is_not_tried_in_every_dialect(mocker):
    parsed = mocker.spy(sql_module, "parsed")
    assert not sql("SELECT " + "abs(1), " * 3000 + "FROM FROM")["read_only"]
    assert parsed.call_count == 2


def test_what_is_spelled_alike_has_the_same_signs_in_each_database():
    def signs(query, spelling):
        return [word for word in words(query, spelling) if word.sort in ("mark", "comment")]

    rng = random.Random(7)
    pieces = [*"''''\"`()[];\\#$@:-/* \neqrn1", "''"]
    queries = ("".join(rng.choices(pieces, k=rng.randint(2, 9))) for _ in range(10_000))
    alike = list(filter(is_spelled_alike, queries))
    assert len(alike) > 1000
    for query in alike:
        assert len({tuple(signs(query, each)) for each in EVERY_SPELLING}) == 1, query


def test_mangled_queries_never_crash_and_never_hide_a_second_statement():
    rng = random.Random(7)
    groups = [(d, q) for each in (READS, OTHERS) for d, group in each.items() for q in group]
    pieces = [*"'\"`()[];\\#$\r\n\0.\ud800", "--", "/*", "*/", " EXPLAIN ", " WITH ", " INTO "]
    for dialect, query in rng.choices(groups, k=1500):
        at, to = sorted(rng.choices(range(len(query) + 1), k=2))
        mangled = query[:at] + rng.choice(pieces) + query[rng.choice((at, to)) :]
        assert sql(mangled, dialect)["read_only"] in (True, False)
        assert not sql(f"DROP TABLE t; {mangled}", dialect)["read_only"]


@pytest.mark.parametrize("call", ["wipe()", "wipe(1)", "wipe(a)", "app.wipe('a')"])
def test_an_unknown_function_is_seen_in_any_place_and_dialect(call):
    places = """SELECT {} | SELECT * FROM {} | SELECT * FROM {} AS x | SELECT 1 FROM t, LATERAL {}
        | SELECT 1 FROM t JOIN {} x ON true | SELECT 1 FROM t CROSS APPLY {} | VALUES ({})
        | SELECT * FROM TABLE({}) | SELECT 1 FROM t LIMIT {}
        | SELECT count(*) OVER (ORDER BY {}) | SELECT date_trunc({}, a) | SELECT date_part({}, a)
        | SELECT to_char(a, {}) | SELECT round(a, 1, 2, {}) | SELECT dateadd({}, 1, a)
        | SELECT now({}) | SELECT json_extract_path(a, {})
        | SELECT string_agg(a, {}) | SELECT regexp_replace(a, b, c, d, e, f, g, {})
        | SELECT 1 FROM t TABLESAMPLE SYSTEM ({}) | DESCRIBE {}"""
    queries = [place.format(call) for place in places.split("|")]
    dialects = [(), *((each,) for each in OTHERS)]
    assert [(q, *d) for q in queries for d in dialects if sql(q, *d)["read_only"]] == []
