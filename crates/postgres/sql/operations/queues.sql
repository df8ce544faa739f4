select to_jsonb(q) || jsonb_build_object('timeout_seconds', extract(epoch from timeout))
from sendoff.queues q where $1 is null or name = $1 order by name
