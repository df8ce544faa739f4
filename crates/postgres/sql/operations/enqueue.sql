select id, duplicate from sendoff.enqueue_many(
    topics => $1, payloads => $2, ordering_keys => $3, idempotency_keys => $4,
    available_ats => array(select sendoff.moment(unnest($5))), metadata => $6, ids => $7, content_types => $8,
    payload_versions => $9, created_ats => array(select sendoff.moment(unnest($10))), idempotency_scopes => $11,
    if_duplicate => $12)
