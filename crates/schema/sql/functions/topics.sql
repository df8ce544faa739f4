-- Which topics a queue's patterns take.

-- A topic pattern, for LIKE.
create or replace function sendoff.like_pattern(pattern text) returns text
language sql immutable
return replace(regexp_replace(pattern, $r$[%_\\]$r$, $r$\\\&$r$, 'g'), '*', '%');

-- The topics of Cloud Tasks, which are private because a task's metadata has credentials. The pattern is fixed, because it
-- must also hold for a task whose queue has been deleted, or that is read from an archive into another database.
create or replace function sendoff.private_topics() returns text
language sql immutable return 'projects/*/locations/*/queues/*';

-- A private topic goes only to a queue that names it in full. No pattern with a * takes it.
create or replace function sendoff.is_private_topic(topic text) returns boolean
language sql immutable return topic like sendoff.like_pattern(sendoff.private_topics());

create or replace function sendoff.wildcards(patterns text[]) returns text[]
language sql immutable
return array(select sendoff.like_pattern(pattern) from unnest(patterns) pattern where strpos(pattern, '*') > 0);

-- Whether some patterns take a topic. The caller works out their sendoff.wildcards once.
create or replace function sendoff.takes_topic(patterns text[], wildcards text[], topic text) returns boolean
language sql immutable
return topic = any(patterns) or topic like any(wildcards) and not sendoff.is_private_topic(topic);
