create table ticklane_private.routes (
    party text not null,
    pattern text not null,
    primary key (party, pattern)
);

-- An owner outlives its line in the settings, so that losing the line exposes nothing.
create table ticklane_private.owners (
    source text primary key,
    party text not null
);

-- A role is admin, metrics or a party.
create table ticklane_private.tokens (
    id text primary key,
    digest bytea not null unique,
    role text not null,
    rate int4 not null,
    note text,
    created timestamptz not null default now(),
    revoked timestamptz
);

-- Each party's database role. The party '' is the group through which they all reach the views.
create table ticklane_private.logins (
    party text primary key,
    name name not null unique
);

-- One row, which changes with every edit of the routes, owners or tokens.
create table ticklane_private.access_version (version uuid not null);
insert into ticklane_private.access_version values (gen_random_uuid());

-- It is only ever locked. Any login could take an advisory lock, and so stop the writers.
create table ticklane_private.turns ();

-- Null for a role that is not confined. A member of the group that is no party's login sees nothing.
create function ticklane_private.party_of(who name) returns text
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    return coalesce(
        (select max(party) from ticklane_private.logins where name in (session_user, who)),
        (select party from ticklane_private.logins where party = '' and not pg_has_role(who, current_user, 'usage')
            and (pg_has_role(who, to_regrole(name), 'usage') or pg_has_role(session_user, to_regrole(name), 'usage'))));
end $$;

-- A party's LIKE patterns: those that spell out their source, and the rest, which other tenants' sources are hidden from.
create function ticklane_private.grants(reader text, out is_all boolean, out named text[], out wide text[], out hidden text[])
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    is_all := reader is null;
    if not is_all then
        select array_agg(likeness) filter (where is_named), array_agg(likeness) filter (where not is_named)
        into named, wide from (
            select pattern ~ '^[^*?]*:' as is_named,
                translate(replace(replace(replace(pattern, '\', '\\'), '%', '\%'), '_', '\_'), '*?', '%_') as likeness
            from (select pattern from ticklane_private.routes where party = reader
                union all select source || ':*' from ticklane_private.owners where party = reader) as own) as spelled;
        hidden := array(select source from ticklane_private.owners
            where split_part(party, '/', 1) <> split_part(reader, '/', 1));
    end if;
end $$;
