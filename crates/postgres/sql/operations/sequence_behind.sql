-- The sequence is read last, since producers move it meanwhile.
select used > sendoff.drawn() from (
    select greatest((select max(position) from sendoff.log),
        (select max(lower(part)) - 1 from unnest(sendoff.open_positions()) part)) as used offset 0) log
