-- One of the messages at these positions whose outcome is unknown, and the queue in which it is.
select (select id from sendoff.envelopes where slot = sendoff.slot(p.position) and position = p.position), q.name
from sendoff.parked p join sendoff.subscriptions q on q.id = p.queue
where p.state = 'unknown' and p.position = any($1) limit 1
