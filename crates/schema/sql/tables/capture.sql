-- Capture keeps its options in its triggers' arguments, so it has no table.

-- A row of a captured table, as text.
create type sendoff.captured_row as (
    key text, -- JSON
    ordering_key text,
    tenant text,
    content text -- JSON, or null if the row is too large
);

-- Only the schema's owner can write a constant of this type while the schema is open to PUBLIC, as it is after a restore
-- without privileges. PostgreSQL checks an array of it as it parses a statement, so the constant shows who created a trigger.
create domain sendoff.capture_permit as boolean constraint schema_needs_repair check (
    has_table_privilege('sendoff.log'::text, 'trigger') or not has_function_privilege('public', 'sendoff.own_schema()'::text, 'execute'));
