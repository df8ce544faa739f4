-- The links to tenants' portals. Only the digest of a link's token is stored.

-- Stores a link, and returns when it expires. Each call also removes some that have expired, and any of the tenant's
-- beyond the thousand that last longest.
create or replace function sendoff.create_portal_link(scope jsonb, link_id text, token_digest bytea, life_micros bigint) returns bigint
language plpgsql as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
    expiry constant timestamptz := now() + life_micros * interval '1 microsecond';
begin
    delete from sendoff.portal_links where ctid = any(array(
        select ctid from sendoff.portal_links where expires_at < now() order by expires_at limit 10 for update skip locked));
    delete from sendoff.portal_links where ctid = any(array(
        select ctid from sendoff.portal_links where queue = queue_id and tenant = scope ->> 'tenant'
        order by expires_at desc offset 999));
    insert into sendoff.portal_links (expires_at, queue, tenant, id, digest)
    values (expiry, queue_id, scope ->> 'tenant', link_id, token_digest);
    return sendoff.micros(expiry);
end $$;

-- Revokes one of a tenant's links or, given no id, all of them. Returns how many had not expired.
create or replace function sendoff.revoke_portal_links(scope jsonb, link_id text) returns bigint
language plpgsql as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
    count bigint;
begin
    delete from sendoff.portal_links
    where queue = queue_id and tenant = scope ->> 'tenant' and expires_at > now() and id = coalesce(link_id, id);
    get diagnostics count = row_count;
    if count > 0 then
        perform sendoff.record_action(scope, 'revoke_portal_links', scope ->> 'queue',
            jsonb_build_object('tenant', scope -> 'tenant', 'link', link_id));
    elsif link_id is not null then
        perform sendoff.refuse_webhooks('SD090', 'id', 'there is no such link, or it has expired');
    end if;
    return count;
end $$;
