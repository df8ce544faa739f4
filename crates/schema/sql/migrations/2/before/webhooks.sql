-- Queues can send to their tenants' own endpoints.
{define webhook_endpoints}
{define endpoint_entries}
{define webhook_usage}
{define portal_links}
