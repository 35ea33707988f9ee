"""Find definitions that use real time or unseeded randomness, because they bypassed the proxy.

An extension's script can create them, and so can an external client that connects directly to the
database's URL.
"""

from __future__ import annotations

from retrylab.sim.postgres.rewrite import UnsupportedSqlError, has_real_clock_call
from retrylab.sim.postgres.upstream import UpstreamConnection

# 16384 is the first OID of a user's object. A default is matched in its stored form, because
# formatting it as SQL can wait for a lock on its table.
PREPARE_AUDIT_SQL = r"""
    PREPARE audit AS
    SELECT 'the default of a column of ' || adrelid::regclass, 'now()' FROM pg_attrdef
    WHERE adbin::text ~ 'SQLVALUEFUNCTION :op [0-8] ' OR EXISTS (
        SELECT FROM regexp_matches(adbin::text, ':funcid (\d+)', 'g') AS call
        JOIN pg_proc ON pg_proc.oid = call[1]::oid
        WHERE pronamespace <> 'retrylab'::regnamespace
        AND proname ~ ('^(now|(transaction|statement|clock)_timestamp|timeofday)$'
            || '|^(gen_random_(uuid|bytes)|uuid_generate_v(1|1mc|4))$')
        AND prolang IN (12, 13)  -- internal, C
    )
    UNION ALL
    SELECT 'the function ' || oid::regproc, prosrc FROM pg_proc
    WHERE oid >= 16384 AND pronamespace <> 'retrylab'::regnamespace AND prolang > 13
    AND prosrc ~* '(?<![\w.])(now\s*\(|(current|clock|statement)_timestamp|current_date|pg_sleep)'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass
        AND objid = pg_proc.oid AND deptype = 'e')
"""


def reject_real_time_definitions(control: UpstreamConnection) -> None:
    """Raise `UnsupportedSqlError` if a column default or a function has not been rewritten."""
    for description, code in control.fetch_rows("EXECUTE audit"):
        if has_real_clock_call(code):
            raise UnsupportedSqlError(
                f"a real clock or random function in {description}",
                "Create the schema with world.database(migrate), through the URL that it passes.",
            )
