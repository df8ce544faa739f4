select json_build_object(
    'id', id, 'topic', topic, 'payload', replace(encode(payload, 'base64'), chr(10), ''),
    'payload_version', payload_version, 'metadata', metadata, 'ordering_key', ordering_key,
    'idempotency_key', idempotency_key, 'tenant', tenant, 'content_type', content_type,
    'available_at', (extract(epoch from available_at) * 1000000)::bigint,
    'expires_at', (extract(epoch from expires_at) * 1000000)::bigint,
    'created_at', (extract(epoch from created_at) * 1000000)::bigint)::text
from sendoff.enqueued()
