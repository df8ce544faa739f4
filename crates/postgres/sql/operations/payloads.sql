-- The payload at each of the positions $1 in base64, or null if it is gone or the role may not see it.
select (
    select translate(encode(payload, 'base64'), e'\n', '') from sendoff.log
    where sendoff.slot(position) = sendoff.slot(pos) and position = pos and sendoff.sees_content())
from unnest($1) with ordinality wanted (pos, nth) order by nth
