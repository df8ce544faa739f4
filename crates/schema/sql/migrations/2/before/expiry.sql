-- Messages can expire. Until the upgrade commits, only the body of a PL/pgSQL function may name the new state.
alter type sendoff.state add value 'expired';
alter table sendoff.checkpoints alter counts set default '{0,0,0,0,0,0,0,0,0,0,0,0}';
{define expiry_timers}
{define subscriptions_with_expiry_idx}
drop function sendoff.unexpired;
