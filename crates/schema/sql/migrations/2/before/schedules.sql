-- Schedules, and capture.
{define cron}
{define stored_schedules}
create sequence sendoff.ticks_busy_since;
create sequence sendoff.ticks_busy_until;
{define captured_row}
{define capture_permit}
