-- Planner settings. The tables that these functions read go from empty to huge between two ANALYZEs, so each read is
-- written to follow one index, whatever the statistics say. The functions that only the sorter and the lanes call get
-- these settings from their connections.

do $$
declare
    signature regprocedure;
begin
    for signature in
        select oid from pg_proc where pronamespace = sendoff.own_schema() and proname in (
            'put_queues', 'queues_of', 'cluster_state', 'cluster_state_changed', 'take_lanes',
            'generated_position', 'position_of', 'drop_unrouted', 'discard_unrouted', 'repeat_cancels',
            'without_cancelled',
            'amend', 'command', 'lane_entries', 'batch_entries', 'handover_candidates', 'fetch_messages', 'first_spilled',
            'find_task', 'keeps_its_name', 'task_attempts', 'task_page', 'task_position', 'tasks_at',
            'restore_results', 'restore', 'with_copies', 'find_old_copies', 'record_erasures',
            'sample', 'series', 'trends', 'recent_rates', 'stalls', 'attention', 'dead_groups', 'blocked_keys', 'failed_compensations',
            'change_tenant', 'check_tenant_lanes', 'publish_tenants', 'starts_since', 'limit_reached',
            'flow_backlogs', 'tenants_at',
            'unrouted_topics', 'find', 'envelope_json', 'tail', 'tail_start',
            'blocked_behind', 'candidate_sequences', 'count_unsorted', 'describe', 'erase', 'erase_reasons', 'inspect', 'matching',
            'oldest_pending_at', 'replay_as_new', 'sweep_deleted', 'unchanged_since_selected',
            'archive_contents', 'archive_attempts', 'kept_page', 'retain_for_replay', 'rotate', 'retain_needed', 'to_retire', 'retire', 'retire_kept', 'recycle', 'prune_page',
            'scope_endpoints', 'endpoint_keys', 'endpoints_to_rekey', 'rekey_endpoints', 'create_endpoint', 'update_endpoint',
            'delete_endpoint', 'report_endpoints', 'list_endpoint_deliveries', 'scope_delivery', 'recover_endpoint',
            'retry_delivery', 'create_portal_link', 'revoke_portal_links',
            'lanes_to_expire', 'expiries', 'watch_backlog', 'without_expired', 'debounce_as_owner',
            'pack_page')
    loop
        execute format('alter function %s set enable_seqscan = off set enable_bitmapscan = off set jit = off
            set max_parallel_workers_per_gather = 0', signature);
    end loop;
end $$;
