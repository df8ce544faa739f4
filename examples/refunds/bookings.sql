-- The application: its bookings, and the one place where it enqueues.

create table bookings (
    reference text primary key,
    ticket text not null,
    cents integer not null,
    refund_requested_at timestamptz
);

-- Returns the message's id. Asking twice gives the same id, and one refund.
create function request_refund(booking text) returns text
language sql as $$
    update bookings set refund_requested_at = coalesce(refund_requested_at, now())
    where reference = booking
    returning sendoff.enqueue(
        'refund.requested', json_build_object('booking', reference, 'ticket', ticket, 'cents', cents),
        ordering_key => reference, idempotency_key => 'refund-' || reference,
        metadata => '{"agency": "north"}')
$$;

insert into bookings values ('AB100', '125-100', 18900), ('AB200', '125-200', 42000), ('AB300', '125-300', 7450);
