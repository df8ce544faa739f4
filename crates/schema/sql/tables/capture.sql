-- Capture keeps its options in its triggers' arguments, so it has no table.

-- A row of a captured table, as text.
create type sendoff.captured_row as (
    key text, -- JSON
    ordering_key text,
    tenant text,
    content text -- JSON, or null if the row is too large
);
