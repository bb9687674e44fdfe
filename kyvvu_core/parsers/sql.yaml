# What sql() knows. A manifest adds to these lists under `parsers: {sql: ...}`.
# An entry holds one name or several, with spaces between them. `*` is a wildcard.

# Functions that only compute or read, beside the thousand or so that sqlglot knows.
# One of your own schemas is written with it: `billing.net_price`.
functions:
  # Text
  - ascii bit_count bit_length btrim casefold char_length chr concat concat_ws convert_from convert_to
    decode difference encode export_set field find_in_set format initcap instr instrb lcase left len
    length lengthb lower lpad ltrim make_set md5 mid nchar normalize oct octet_length ord parse_ident
    patindex position printf quote quote_ident quote_literal quote_nullable quotename repeat replace
    replicate reverse right rpad rtrim sha sha1 sha2 sha224 sha256 sha384 sha512 soundex split_part
    starts_with str strcmp string_escape string_to_array string_to_table strpos substr substrb
    substring substring_index translate trim ucase unaccent unhex unicode unistr upper bin conv crc32
    digest hashtext checksum binary_checksum checksum_agg datalength formatmessage metaphone
    dmetaphone word_similarity strict_word_similarity similarity levenshtein jaccard hamming
    jaro_similarity charset coercibility collation get_byte set_byte set_bit strip_accents hash
    prefix suffix textcat base64_decode base64_encode from_base64 to_base64 to_hex to_ascii to_bin
    to_oct to_code_points try_parse parse isnumeric isdate isjson choose nlssort textlen to_clob string_split
    to_nchar rawtohex hextoraw ora_hash fnv_hash func_sha1 format_bytes aes_encrypt aes_decrypt
    uncompress random_bytes dump vsize bar is_normalized sys_connect_by_path text_analyze
    bag_of_words tf_idf ml.distance ml.ngrams
  - regexp regexp_count regexp_extract regexp_extract_all regexp_full_match regexp_instr regexp_like
    regexp_match regexp_matches regexp_replace regexp_split_to_array regexp_split_to_table
    regexp_substr regexp_substr_all regexp_contains
  # Numbers and statistics
  - acosd asind atand atan2d cosd cotd sind tand div erf erfc gamma lgamma gcd lcm log1p min_scale scale
    trim_scale mod num_nonnulls num_nulls random_normal randomblob zeroblob total product mad entropy
    geomean histogram mode ratio_to_report stdevp var varp every bit_and bit_or bit_xor bool_and
    bool_or isfinite is_inf is_nan safe_divide square haversine conditional_change_event
    conditional_true_event approx_percentile approx_distinct approx_quantile stats_mode lnnvl
    to_number to_numeric to_decimal to_double to_boolean to_binary to_varchar to_char to_variant
    to_object to_array to_json to_jsonb to_json_string as_array as_boolean as_char as_date as_decimal
    as_double as_integer as_number as_object as_varchar is_boolean is_date is_decimal is_double
    is_integer is_object is_varchar likely unlikely likelihood ifnull isnull iif nvl interval
    int2 int4 int8 float4 float8 numeric text bool error varchar money as_real is_real bitand remainder
    dexp dlog1 dlog10 fsum favg even signbit nullifzero
  # Dates and times
  - age addtime subtime adddate subdate clock_timestamp statement_timestamp transaction_timestamp
    timeofday now curdate curtime sysdate getdate getutcdate sysutcdatetime date time datetime
    timestamp timestamptz timezone julianday unixepoch unix_timestamp timediff strftime date_add
    date_sub date_subtract date_diff date_part date_trunc date_bin date_bucket date_format dateadd
    datediff datepart datename datetrunc datefromparts datetimefromparts datetime2fromparts
    timefromparts time_bucket time_bucket_gapfill time_format time_to_sec sec_to_time timestampadd
    timestampdiff to_date to_days to_seconds from_days to_time to_timestamp to_timestamp_ltz
    to_timestamp_ntz to_timestamp_tz make_date make_interval make_time make_timestamp
    make_timestamptz makedate maketime period_add period_diff get_format hour minute second
    microsecond weekday yearweek dayname monthname last_day switchoffset todatetimeoffset
    numtodsinterval numtoyminterval from_tz epoch_us epoch_ns days years months hours minutes
    seconds current_date current_time current_timestamp utc_date utc_time utc_timestamp century
    decade era isoyear millisecond date_cmp date_part_year new_time timetz as_timestamp_ntz
    datetimeoffsetfromparts smalldatetimefromparts
  # Arrays, ranges, JSON and XML
  - array_append array_cat array_dims array_fill array_length array_lower array_ndims array_position
    array_positions array_prepend array_remove array_replace array_reverse array_sample array_shuffle
    array_sort array_to_json array_to_string array_upper array_unique array_join array_extract
    array_slice array_includes array_is_distinct array_avg array_transform trim_array cardinality
    generate_series generate_subscripts unnest list_aggregate list_extract list_position list_unique
    list_sum list_avg list_reduce map_keys map_values map_entries map_extract offset ordinal
    safe_offset safe_ordinal all any some row list_count list_first list_last list_zip struct_insert
    arrays_to_object get_array_length generate_range_array
  - int4range int8range numrange daterange tsrange tstzrange isempty lower_inc upper_inc lower_inf
    upper_inf range_agg range_merge range_intersect_agg range_contains range_overlaps range_start
    range_end multirange datemultirange nummultirange tsmultirange tstzmultirange
    enum_first enum_last enum_range
  - json jsonb json_agg* jsonb_agg* json_array* jsonb_array* json_build_* jsonb_build_* json_each*
    jsonb_each* json_extract* jsonb_extract* json_object* jsonb_object* json_populate_*
    jsonb_populate_* json_to_* jsonb_to_* jsonb_path_* json_group_* jsonb_group_* json_contains*
    json_merge* json_query* json_value* json_depth json_exists json_insert jsonb_insert json_keys
    json_length json_modify json_overlaps json_patch json_path_exists json_pretty jsonb_pretty
    json_quote json_remove json_replace json_scalar json_search json_serialize json_set jsonb_set
    jsonb_set_lax json_strip_nulls jsonb_strip_nulls json_tree json_type json_typeof jsonb_typeof
    json_unquote json_valid json_parse json_format json_structure jsonb_exists jsonb_exists_any
    jsonb_exists_all row_to_json object_delete object_pick hstore akeys avals skeys svals
    json_storage_size json_schema_valid is_valid_json
  - xmlagg xmlattributes xmlcomment xmlconcat xmlexists xmlforest xmlparse xmlpi xmlroot xmlserialize
    xpath xpath_exists parse_xml extractvalue to_xml xml_is_well_formed*
    (value).value (value).query (value).exist  # T-SQL's methods of XML.
  # Search, networks and geometry
  - to_tsvector to_tsquery plainto_tsquery phraseto_tsquery websearch_to_tsquery ts_rank ts_rank_cd
    ts_headline setweight strip numnode tsvector_to_array array_to_tsvector bm25 highlight snippet
    freetext contains matchinfo offsets ts_debug ts_delete ts_filter ts_lexize ts_parse querytree
    tsquery_phrase get_current_ts_config
  - abbrev broadcast family host hostmask masklen netmask network set_masklen inet_aton inet_ntoa
    inet6_aton inet6_ntoa is_ipv4 is_ipv6 is_uuid bin_to_uuid uuid_to_bin uuid_generate_v4 uuidv4 uuidv7
    cidr inet_merge inet_same_family sys_guid net.host net.reg_domain net.public_suffix net.ip* net.safe_ip_*
    hll_count.* kll_quantiles.* bqutil.fn.*
  - st_* h3_* s2_* to_geography to_geometry try_to_geography try_to_geometry point polygon box circle
    line lseg area center radius diameter height width npoints earth_distance ll_to_earth
  - l1_distance l2_distance l2_normalize inner_product vector_dims vector_norm uuid_extract_*
  # ClickHouse
  - tostartof* toyyyy* todate* toint* touint* tofloat* todecimal* tostring toyear tomonth tohour
    todayof* tounixtimestamp uniq uniqexact uniqif sumif avgif minif maxif grouparray jsonextract*
  # About the database
  - current_catalog current_database current_schema current_schemas current_setting current_user
    current_role current_account current_region current_version current_warehouse current_query
    version database schema user session_user system_user connection_id found_rows row_count changes
    total_changes last_insert_rowid currval lastval typeof sqlite_version sqlite_source_id
    format_type col_description obj_description shobj_description to_regclass to_regtype to_regproc
    to_regnamespace to_regrole has_*_privilege pg_has_role row_security_active inet_client_addr
    inet_client_port inet_server_addr inet_server_port pg_backend_pid pg_blocking_pids pg_typeof
    pg_column_size pg_database_size pg_indexes_size pg_relation_size pg_table_size pg_tablespace_size
    pg_total_relation_size pg_size_pretty pg_size_bytes pg_get_*def pg_get_expr pg_get_function_*
    pg_get_keywords pg_get_serial_sequence pg_get_userbyid pg_*_is_visible pg_encoding_to_char
    pg_client_encoding pg_is_in_recovery pg_postmaster_start_time pg_conf_load_time pg_current_wal_lsn
    pg_last_wal_receive_lsn pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_wal_lsn_diff
    pg_stat_get_* pg_partition_tree pg_partition_root pg_partition_ancestors pg_options_to_table
    pg_input_is_valid aclexplode acldefault oidvectortypes getdatabaseencoding mxid_age
    pg_available_extensions pg_collation_for pg_column_compression pg_describe_object
    pg_identify_object pg_index*_has_property pg_my_temp_schema pg_is_other_temp_schema
    pg_relation_filenode pg_relation_is_updatable pg_sequence_last_value pg_tablespace_location
    pg_current_snapshot pg_xact_commit_timestamp to_regprocedure
  - db_id db_name object_id object_name object_schema_name object_definition objectproperty schema_id
    schema_name col_length col_name columnproperty type_id type_name serverproperty databasepropertyex
    user_name host_name app_name scope_identity ident_current get_ddl sys_context system$typeof
    duckdb_tables duckdb_columns duckdb_views duckdb_schemas duckdb_indexes duckdb_constraints
    duckdb_types duckdb_functions pragma_table_info pragma_table_xinfo pragma_table_list
    pragma_index_list pragma_index_info pragma_foreign_key_list is_member is_srvrolemember
    has_perms_by_name original_login objectpropertyex indexproperty index_col sql_variant_property
    rowcount_big dm_exec_sql_text dm_db_index_physical_stats last_query_id userenv

# Functions that are never read-only, even if sqlglot or the list above knows them.
functions_with_effects:
  # Files, other servers and paid models
  - read_csv* read_parquet read_json* read_ndjson* read_text read_blob read_xlsx read_files parquet_*
    st_read* load_file readfile writefile to_file try_to_file directory file url s3 glob
    pg_read_* pg_ls_* pg_stat_file pg_file_* lo_* dblink* openquery openrowset opendatasource
    external_query ai_* generate_text generate_embedding generate_text_embedding generate_table
    generate_bool generate_int generate_double secret try_secret getenv
  # Queries given as text
  - query query_table query_to_xml* table_to_xml* cursor_to_xml* schema_to_xml* database_to_xml*
    ts_stat ts_rewrite crosstab* xpath_table result_scan identifier
  # Those of PostGIS that write
  - st_createtopogeo st_inittopogeo st_addiso* st_addedge* st_remedge* st_remiso* st_removeiso*
    st_modedge* st_newedge* st_moveisonode st_changeedgegeom st_createoverview
  # Sequences, locks, settings and the server itself
  - nextval setval getnextval set_config setseed get_lock release_lock release_all_locks sleep benchmark
    pg_sleep* pg_advisory_* pg_try_advisory_* pg_notify pg_cancel_backend pg_terminate_backend
    pg_reload_conf pg_stat_reset* pg_create_* pg_drop_* pg_logical_* pg_replication_* load_extension

# Those that are called with no brackets too: `sequence.nextval`, and PostgreSQL's `x.f` for `f(x)`.
functions_as_fields:
  - nextval setseed ts_stat dblink* lo_creat* lo_import lo_unlink pg_read_* pg_ls_* pg_stat_file
    pg_stat_reset* pg_file_unlink pg_sleep* pg_advisory_* pg_try_advisory_* pg_cancel_backend
    pg_terminate_backend pg_create_* pg_drop_* pg_backup_* pg_promote pg_replication_origin_* pg_log_*
    lo_get pg_import_system_collations brin_summarize_new_values gin_clean_pending_list

# Schemas whose functions are the database's own.
function_schemas: [pg_catalog, safe, sys]

# Tables that show passwords, keys or the server's files. A name with no schema is in any schema.
secret_tables:
  - pg_authid pg_shadow pg_user_mapping pg_user_mappings pg_subscription pg_hba_file_rules
    pg_ident_file_mappings pg_file_settings pg_largeobject user_mapping_options
  - mysql.user mysql.global_priv mysql.password_history mysql.servers mysql.slave_master_info
  - sql_logins syslogins sysxlgns sys.credentials user$ link$ sqlite_dbpage
  - vault.secrets decrypted_secrets
  - pragma_optimize pragma_wal_checkpoint pragma_incremental_vacuum  # To read these runs them.

# Words that begin a statement in T-SQL, which needs no `;` before one. All are reserved there.
statements:
  - alter backup begin bulk checkpoint commit create dbcc deallocate declare delete deny drop exec
    execute grant insert kill merge raiserror reconfigure restore revert revoke rollback save set
    setuser shutdown truncate update updatetext use waitfor writetext

# Pragmas that only read when they are given no value.
pragmas:
  - application_id auto_vacuum busy_timeout cache_size collation_list compile_options data_version
    database_list database_size encoding foreign_keys freelist_count function_list journal_mode
    module_list page_count page_size pragma_list query_only schema_version show_tables synchronous
    user_version version
# Pragmas whose argument says what to read.
pragmas_with_argument:
  - foreign_key_check foreign_key_list index_info index_list index_xinfo integrity_check quick_check
    table_info table_list table_xinfo
