select distinct topic from unnest($1) place, lateral (
    select topic from sendoff.envelopes where slot = sendoff.slot(place) and position = place offset 0) m
