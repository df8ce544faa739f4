-- Cron expressions and time zones. Their rules are only here, so that SQL can refuse a wrong one at once, and so that
-- all relays go by one clock and one set of zones.

-- The error names the parameter at fault as its column.
create or replace function sendoff.refuse_schedule(field text, problem text) returns void
language plpgsql as $$
begin
    raise using message = field || ' ' || problem, column = field,
        errcode = 'SD08' || array_position('{name, cron, timezone, missed, expire_after, schedule}'::text[], field) - 1;
end $$;

create or replace function sendoff.refuse_cron(cron text, problem text) returns void
language sql return sendoff.refuse_schedule('cron', concat(to_json(left(cron, 100)), ' ', problem));

-- The bits of one field, as sendoff.cron describes them. `names` stand for the numbers from `low` up.
create or replace function sendoff.parse_cron_field(cron text, field text, what text, low integer, high integer, names text[])
returns bigint
language plpgsql as $$
declare
    -- Multiplying a weekday's bit by this repeats it for each of five weeks.
    every_week constant bigint := 270549121;
    item text;
    part text[];
    first integer;
    last integer;
    bits bigint := 0;
begin
    foreach item in array string_to_array(field, ',') loop
        if what = 'day' and item = 'L' then
            bits := bits | 1;
            continue;
        end if;
        -- The parts are a star, the first value, the last value, the step and the week. Finding them is slow, so the
        -- commonest items are taken first.
        part := case when item = '*' then array[item] when item ~ '^[0-9]{1,4}$' then array[null, item] else regexp_match(
            item, '^(\*){0,1}([0-9]{1,4}|[A-Z]{3}){0,1}(-[0-9]{1,4}|-[A-Z]{3}){0,1}(/[0-9]{1,4}){0,1}(L|#[1-5]){0,1}$') end;
        if num_nonnulls(part[1], part[2]) <> 1 or part[1] || part[3] is not null
            or part[5] is not null and (what <> 'weekday' or num_nonnulls(part[1], part[3], part[4]) > 0)
        then
            perform sendoff.refuse_cron(cron, format('has %s as its %s; write a number, a range like 1-5, a step like */2, '
                'a list like 1,3 or a star', to_json(left(item, 20)), what));
        end if;
        part[3] := substr(part[3], 2);
        first := case when part[1] = '*' then low when part[2] < 'A' collate "C" then part[2]::integer
            else array_position(names, part[2]) + low - 1 end;
        last := case when part[3] < 'A' collate "C" then part[3]::integer
            when part[3] = 'SUN' and what = 'weekday' and first > 0 then 7
            when part[3] is not null then array_position(names, part[3]) + low - 1
            when coalesce(part[1], part[4]) is null then first
            when what = 'weekday' then greatest(first, 6) else high end;
        if (first between low and high and last between low and high) is not true then
            perform sendoff.refuse_cron(cron, format('has %s as its %s, which must be from %s to %s%s', to_json(item), what,
                low, high, ', or from ' || names[1] || ' to ' || names[cardinality(names)]));
        elsif first > last then
            perform sendoff.refuse_cron(cron, format('has the range %s, which runs backwards; write two ranges, like 22-23,0-2', item));
        elsif substr(part[4], 2)::integer not between 1 and high + 1 then
            perform sendoff.refuse_cron(cron, format('has %s as its %s, whose step must be from 1 to %s', to_json(item), what, high + 1));
        end if;
        for n in first..last by coalesce(substr(part[4], 2)::integer, 1) loop
            bits := bits | case when what <> 'weekday' then 1::bigint << n
                when part[5] is null then every_week << n % 7
                when part[5] = 'L' then 1::bigint << 35 + n % 7
                else 1::bigint << 7 * (substr(part[5], 2)::integer - 1) + n % 7 end;
        end loop;
    end loop;
    return bits;
end $$;

create or replace function sendoff.parse_cron(cron text) returns sendoff.cron
language plpgsql as $$
declare
    written constant text := upper(btrim(cron, E' \t\r\n') collate "C");
    fields text[] := regexp_split_to_array(coalesce('{"@YEARLY": "0 0 1 1 *", "@ANNUALLY": "0 0 1 1 *", "@MONTHLY": "0 0 1 * *",
        "@WEEKLY": "0 0 * * 0", "@DAILY": "0 0 * * *", "@MIDNIGHT": "0 0 * * *", "@HOURLY": "0 * * * *"}'::jsonb ->> written, written),
        E'[ \t\r\n]+');
begin
    if octet_length(cron) > 1000 then
        perform sendoff.refuse_cron(cron, 'is over the limit of 1000 bytes');
    elsif cardinality(fields) = 5 then
        fields := '0'::text || fields;
    elsif cardinality(fields) is distinct from 6 then
        perform sendoff.refuse_cron(coalesce(cron, ''),
            'must have five fields (minute, hour, day, month and weekday), or six with seconds first, like "30 2 * * *"');
    end if;
    -- Some crons write a question mark for any day.
    fields[4:6] := array[replace(fields[4], chr(63), '*'), fields[5], replace(fields[6], chr(63), '*')];
    return (
        sendoff.parse_cron_field(cron, fields[1], 'second', 0, 59, null),
        sendoff.parse_cron_field(cron, fields[2], 'minute', 0, 59, null),
        sendoff.parse_cron_field(cron, fields[3], 'hour', 0, 23, null),
        sendoff.parse_cron_field(cron, fields[4], 'day', 1, 31, null),
        sendoff.parse_cron_field(cron, fields[5], 'month', 1, 12, '{JAN, FEB, MAR, APR, MAY, JUN, JUL, AUG, SEP, OCT, NOV, DEC}'),
        sendoff.parse_cron_field(cron, fields[6], 'weekday', 0, 7, '{SUN, MON, TUE, WED, THU, FRI, SAT}'),
        fields[4] <> '*' and fields[6] <> '*',
        strpos(fields[2] || fields[3], '*') = 0)::sendoff.cron;
end $$;

-- PostgreSQL also takes abbreviations, which have no summer time, and offsets, whose sign it reverses. So only a name
-- in the form of a place is allowed.
create or replace function sendoff.check_timezone(zone text) returns void
language plpgsql as $$
begin
    if (zone collate "C" ~* '^(UTC|Etc/GMT(\+([0-9]|1[0-2])|-([0-9]|1[0-4]))|[a-z]+(/[a-z_-]{1,30}){1,2})$'
        and zone collate "C" !~* '^(right|posix)/' and now() at time zone zone is not null) is not true
    then
        raise invalid_parameter_value;
    end if;
exception when invalid_parameter_value then
    perform sendoff.refuse_schedule('timezone', format(
        '%s is not a zone that the database knows; write one like "Europe/Berlin" or "UTC"', to_json(coalesce(left(zone, 100), ''))));
end $$;

-- The lowest set bit from `low` up, or null.
create or replace function sendoff.next_bit(bits bigint, low integer) returns integer
language sql immutable parallel safe
return low + nullif(bit_count((~(bits >> low) & ((bits >> low) - 1))::bit(64)), 64)::integer;

-- The first time on a wall clock, from `wall` on, that an expression allows. Null if there is none up to `horizon`.
create or replace function sendoff.next_wall_time(cron sendoff.cron, wall timestamp, horizon timestamp) returns timestamp
language plpgsql immutable as $$
declare
    today date := wall;
    elapsed integer := date_part('epoch', wall - today);
    day integer;
    found_at integer;
begin
    while today <= horizon loop
        if cron.months >> date_part('month', today)::integer & 1 = 0 then
            today := date_trunc('month', today::timestamp) + interval '1 month';
        else
            day := date_part('day', today);
            if (cron.days & (1::bigint << day | (date_part('day', today + 1) = 1)::integer) <> 0)::integer
                + (cron.weekdays >> date_part('dow', today)::integer
                    & (1::bigint << (day - 1) / 7 * 7 | ((date_part('day', today + 7) < day)::integer::bigint << 35)) <> 0)::integer
                >= 2 - cron.either_day::integer
            then
                -- The time is in this minute, in a later minute of this hour, or in a later hour.
                found_at := coalesce(
                    case when cron.hours >> elapsed / 3600 & 1 = 1 then coalesce(
                        case when cron.minutes >> elapsed / 60 % 60 & 1 = 1
                            then elapsed / 60 * 60 + sendoff.next_bit(cron.seconds, elapsed % 60) end,
                        elapsed / 3600 * 3600 + sendoff.next_bit(cron.minutes, elapsed / 60 % 60 + 1) * 60
                            + sendoff.next_bit(cron.seconds, 0)) end,
                    sendoff.next_bit(cron.hours, elapsed / 3600 + 1) * 3600 + sendoff.next_bit(cron.minutes, 0) * 60
                        + sendoff.next_bit(cron.seconds, 0));
                if found_at is not null then
                    return today + found_at * interval '1 second';
                end if;
            end if;
            today := today + 1;
        end if;
        elapsed := 0;
    end loop;
    return null;
end $$;

-- In the functions below, a moment is a timestamp in UTC, so that no sum depends on the session's zone.

create or replace function sendoff.utc_offset(zone text, moment timestamp) returns interval
language sql immutable parallel safe return (moment at time zone interval '0' at time zone zone) - moment;

-- The second at which a zone's offset changes, given that it does so once after `low` and by `high`.
create or replace function sendoff.clock_change(zone text, low timestamp, high timestamp) returns timestamp
language plpgsql immutable as $$
declare
    middle timestamp;
begin
    while high - low > interval '1 second' loop
        middle := date_trunc('second', low + (high - low) / 2);
        if sendoff.utc_offset(zone, middle) = sendoff.utc_offset(zone, low) then
            low := middle;
        else
            high := middle;
        end if;
    end loop;
    return high;
end $$;

-- The first tick after a time, or null if there is none in 50 years. It assumes that a zone's clocks change at most
-- once in a day.
create or replace function sendoff.tick_after(cron sendoff.cron, zone text, after timestamptz) returns timestamptz
language plpgsql immutable strict as $$
declare
    moment timestamp := date_trunc('second', after at time zone interval '0') + interval '1 second';
    horizon constant timestamp := moment + interval '50 years';
    shift interval := sendoff.utc_offset(zone, moment - interval '1 second');
    tick timestamp;
    reach timestamp;
    earlier_shift interval;
begin
    loop
        -- This is the tick if the clocks do not change before it.
        tick := sendoff.next_wall_time(cron, moment + shift, horizon) - shift;
        exit when tick is null;
        reach := least(tick, moment + interval '1 day');
        if sendoff.utc_offset(zone, reach) <> shift then
            moment := sendoff.clock_change(zone, moment - interval '1 second', reach);
            -- A fixed time that the clocks skip runs as they jump.
            if cron.is_fixed and tick + shift < moment + sendoff.utc_offset(zone, moment) then
                return moment at time zone interval '0';
            end if;
        elsif reach < tick then
            moment := greatest(reach, tick - interval '2 days');
        else
            -- A fixed time that the clocks repeat runs only the first time.
            earlier_shift := sendoff.utc_offset(zone, tick - interval '1 day');
            exit when not cron.is_fixed or earlier_shift <= shift
                or sendoff.utc_offset(zone, tick + shift - earlier_shift) = shift;
            moment := tick + interval '1 second';
        end if;
        shift := sendoff.utc_offset(zone, moment);
    end loop;
    return tick at time zone interval '0';
end $$;

-- The last tick up to `until`, given an earlier one. It halves the span, since there may be millions between.
create or replace function sendoff.last_tick(cron sendoff.cron, zone text, tick timestamptz, until timestamptz)
returns timestamptz
language plpgsql immutable strict as $$
declare
    middle timestamptz := tick;
    later timestamptz;
begin
    loop
        later := sendoff.tick_after(cron, zone, middle);
        if later <= until then
            tick := later;
        else
            until := middle;
        end if;
        exit when until - tick < interval '1 second';
        middle := tick + date_part('epoch', until - tick) / 2 * interval '1 second';
    end loop;
    return tick;
end $$;

-- The first tick of an expression after a time. It refuses a wrong expression or zone, as sendoff.put_schedule does.
create or replace function sendoff.next_tick(cron text, timezone text default 'UTC', after timestamptz default clock_timestamp())
returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('next_tick');
    end if;
    if not sendoff.is_storable(after) then
        raise datetime_field_overflow using message = 'after must be in the years 1 to 9999';
    end if;
    perform sendoff.check_timezone(timezone);
    return sendoff.tick_after(sendoff.parse_cron(cron), timezone, after);
end $$;
