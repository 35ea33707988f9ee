-- The replacements for functions that use real time or unseeded randomness. See rewrite.py.
--
-- The proxy passes values through sequences, because every session sees a sequence's new value
-- at once, in any transaction. Times are Unix times in microseconds. The functions report to the
-- proxy with INFO notices, which the server always sends, even before a statement blocks.

CREATE SCHEMA retrylab;
GRANT USAGE ON SCHEMA retrylab TO PUBLIC;
CREATE SEQUENCE retrylab.clock;
CREATE SEQUENCE retrylab.expired_sleep;
CREATE SEQUENCE retrylab.expired_timer MINVALUE 0;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA retrylab TO PUBLIC;

-- The index of the session's own sequences, or NULL in a migration.
CREATE FUNCTION retrylab.get_slot() RETURNS text STABLE LANGUAGE sql
AS $$ SELECT pg_catalog.current_setting('retrylab.slot', true) $$;

CREATE FUNCTION retrylab.read_time(sequence_name text) RETURNS timestamptz STABLE LANGUAGE sql AS $$
    SELECT timestamptz 'epoch' + interval '1 microsecond'
        * pg_sequence_last_value(coalesce(sequence_name, 'retrylab.clock')::regclass)
$$;

CREATE FUNCTION retrylab.now() RETURNS timestamptz STABLE LANGUAGE sql
AS $$ SELECT retrylab.read_time('retrylab.transaction_start_' || retrylab.get_slot()) $$;
CREATE FUNCTION retrylab.statement_timestamp() RETURNS timestamptz STABLE LANGUAGE sql
AS $$ SELECT retrylab.read_time('retrylab.statement_start_' || retrylab.get_slot()) $$;
CREATE FUNCTION retrylab.clock_timestamp() RETURNS timestamptz VOLATILE LANGUAGE plpgsql
AS $$ BEGIN RETURN retrylab.read_time(NULL); END $$;
CREATE FUNCTION retrylab.timeofday() RETURNS text VOLATILE LANGUAGE sql
AS $$ SELECT to_char(retrylab.clock_timestamp(), 'Dy Mon DD HH24:MI:SS.US YYYY TZ') $$;
CREATE FUNCTION retrylab.transaction_timestamp() RETURNS timestamptz STABLE LANGUAGE sql
AS $$ SELECT retrylab.now() $$;
CREATE FUNCTION retrylab.current_date() RETURNS date STABLE LANGUAGE sql
AS $$ SELECT retrylab.now()::date $$;
CREATE FUNCTION retrylab.current_timestamp(digits int = 6) RETURNS timestamptz STABLE LANGUAGE sql
AS $$ SELECT pg_catalog.timestamptz(retrylab.now(), least(digits, 6)) $$;
CREATE FUNCTION retrylab.localtimestamp(digits int = 6) RETURNS timestamp STABLE LANGUAGE sql
AS $$ SELECT retrylab.current_timestamp(digits)::timestamp $$;
CREATE FUNCTION retrylab.current_time(digits int = 6) RETURNS timetz STABLE LANGUAGE sql
AS $$ SELECT retrylab.current_timestamp(digits)::timetz $$;
CREATE FUNCTION retrylab.localtime(digits int = 6) RETURNS time STABLE LANGUAGE sql
AS $$ SELECT retrylab.current_timestamp(digits)::time $$;
CREATE FUNCTION retrylab.age(timestamptz) RETURNS interval STABLE LANGUAGE sql
AS $$ SELECT pg_catalog.age(retrylab.current_date()::timestamptz, $1) $$;
CREATE FUNCTION retrylab.age(timestamp) RETURNS interval STABLE LANGUAGE sql
AS $$ SELECT pg_catalog.age(retrylab.current_date()::timestamp, $1) $$;
CREATE FUNCTION retrylab.age(xid) RETURNS int STABLE LANGUAGE sql
AS $$ SELECT pg_catalog.age($1) $$;

CREATE FUNCTION retrylab.pg_sleep(seconds float8) RETURNS void STRICT LANGUAGE plpgsql AS $$
DECLARE
    -- It identifies the session and the start time, so no earlier sleep has the same value.
    sleep_id bigint := pg_sequence_last_value('retrylab.clock') % 1e14::bigint * 10000
        + retrylab.get_slot()::int;
BEGIN
    IF seconds > 0 AND sleep_id IS NOT NULL THEN
        RAISE INFO '% %', sleep_id, seconds USING ERRCODE = 'RL001';
        WHILE pg_sequence_last_value('retrylab.expired_sleep') IS DISTINCT FROM sleep_id LOOP
            PERFORM pg_catalog.pg_sleep(0.002);
        END LOOP;
    END IF;
END $$;
CREATE FUNCTION retrylab.pg_sleep_for(interval) RETURNS void STRICT LANGUAGE sql
AS $$ SELECT retrylab.pg_sleep(extract(epoch FROM $1)) $$;
CREATE FUNCTION retrylab.pg_sleep_until(timestamptz) RETURNS void STRICT LANGUAGE sql
AS $$ SELECT retrylab.pg_sleep_for($1 - retrylab.clock_timestamp()) $$;

CREATE FUNCTION retrylab.set_config(name text, value text, is_local boolean) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_catalog.current_setting('retrylab.' || name, true) IS NULL THEN
        RETURN pg_catalog.set_config(name, value, is_local);
    END IF;
    IF value IS NOT NULL THEN  -- The real setting validates and normalizes the value.
        value := pg_catalog.set_config(name, value, true);
        PERFORM pg_catalog.set_config(name, NULL, true);
    END IF;
    value := pg_catalog.set_config('retrylab.' || name, value, is_local);
    IF retrylab.get_slot() IS NOT NULL THEN
        RAISE INFO '% %', lower(name), value USING ERRCODE = 'RL002';
    END IF;
    RETURN value;
END $$;

-- The proxy ends a wait by cancelling the statement. A block with exception handlers calls this
-- first, to convert the cancellation to the error of the timer that expired.
CREATE FUNCTION retrylab.raise_timer_error() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE INFO 'cancelled' USING ERRCODE = 'RL003';
    CASE pg_sequence_last_value('retrylab.expired_timer')
        WHEN 1 THEN RAISE query_canceled USING MESSAGE = 'canceling statement due to statement timeout';
        WHEN 2 THEN RAISE lock_not_available USING MESSAGE = 'canceling statement due to lock timeout';
        WHEN 3 THEN RAISE deadlock_detected USING MESSAGE = 'deadlock detected';
        ELSE RETURN true;
    END CASE;
END $$;

-- The proxy seeds random() in each session. The other inputs keep the values unique if the
-- application calls setseed() too.
CREATE FUNCTION retrylab.generate_hex_digits() RETURNS text VOLATILE LANGUAGE sql AS $$
    SELECT left(encode(sha256(convert_to(
        concat(random(), retrylab.get_slot(), pg_sequence_last_value('retrylab.clock')), 'UTF8'
    )), 'hex'), 32)
$$;
CREATE FUNCTION retrylab.gen_random_uuid() RETURNS uuid VOLATILE LANGUAGE sql AS $$
    SELECT overlay(overlay(retrylab.generate_hex_digits() PLACING '4' FROM 13)
        PLACING to_hex(8 + floor(4 * random())::int) FROM 17)::uuid
$$;
CREATE FUNCTION retrylab.uuid_generate_v4() RETURNS uuid VOLATILE LANGUAGE sql
AS $$ SELECT retrylab.gen_random_uuid() $$;
CREATE FUNCTION retrylab.gen_random_bytes(size int) RETURNS bytea VOLATILE STRICT LANGUAGE sql AS $$
    SELECT decode(left(string_agg(retrylab.generate_hex_digits(), ''), 2 * size), 'hex')
    FROM generate_series(0, size / 16)
$$;

-- Returns [name, columns, rows] for each table, and leaves the caller's locks unchanged. `rows` is
-- null if the table is locked or has more than `max_rows` rows. The result is NULL in a
-- serializable transaction, whose predicate locks would outlast the rollback of a subtransaction.
-- The settings give a value the same text in every session.
CREATE FUNCTION retrylab.read_tables(max_rows int) RETURNS jsonb VOLATILE LANGUAGE plpgsql
SET search_path = pg_catalog, public SET row_security = off SET TimeZone = 'UTC'
SET DateStyle = 'ISO' SET IntervalStyle = 'postgres' SET extra_float_digits = 1
SET bytea_output = 'hex' SET jit = off AS $$
DECLARE
    relation record;
    table_rows jsonb;
    tables jsonb := '[]';
BEGIN
    IF current_setting('transaction_isolation') = 'serializable' THEN
        RETURN NULL;
    END IF;
    FOR relation IN
        SELECT pg_class.oid::regclass AS name, jsonb_agg(attname ORDER BY attnum) AS columns,
            string_agg(format('%I::text', attname), ', ' ORDER BY attnum) AS expressions
        FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
        WHERE relkind = 'r' AND relpersistence <> 't' AND attnum > 0 AND NOT attisdropped
            AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
        GROUP BY pg_class.oid ORDER BY pg_class.oid
    LOOP
        table_rows := NULL;
        BEGIN
            EXECUTE format('LOCK ONLY %s IN ACCESS SHARE MODE NOWAIT', relation.name);
            EXECUTE format(
                'SELECT coalesce(jsonb_agg(fields), ''[]'') '
                'FROM (SELECT ARRAY[%s] AS fields FROM ONLY %s LIMIT %s) AS limited',
                relation.expressions, relation.name, max_rows + 1
            ) INTO table_rows;
            RAISE 'Roll back the subtransaction, to release its lock.';
        EXCEPTION WHEN OTHERS THEN
            tables := tables || jsonb_build_array(jsonb_build_array(
                relation.name, relation.columns,
                CASE WHEN jsonb_array_length(table_rows) <= max_rows THEN table_rows END
            ));
        END;
    END LOOP;
    RETURN tables;
END $$;
