-- Messages can be debounced.
create sequence sendoff.interventions;
