-- Schedules, and capture.
{define cron}
{define stored_schedules}
{define ticks_busy_since}
{define captured_row}
