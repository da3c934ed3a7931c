-- What graphtap keeps in the source. Any role that may create a schema can install this; the
-- functions then act with that role's rights, which must include owning graph-node's tables.
create schema if not exists graphtap;

create table if not exists graphtap.pipelines (
  name text primary key,
  format integer not null,
  slot text not null,          -- also the publication's name
  publication oid,             -- the publication that the slot was made for
  lineage text,                -- the slot's generation: new with every slot
  plan text,                   -- what the lock's latest holder reads and writes
  status jsonb,                -- the running pipeline's latest report
  reported_at timestamptz
);

create table if not exists graphtap.tapped (
  slot text,
  schema_name text,
  table_name text,
  membership oid not null,     -- the pg_publication_rel row that has carried the table
  since pg_lsn not null,       -- without a break since here
  reader text not null,
  granted boolean not null,    -- whether the reader's SELECT came from graphtap
  identity_before "char" not null,
  dropped_in xid8,             -- the transaction that dropped the table
  primary key (slot, schema_name, table_name)
);

-- The checkpoints of sinks that cannot hold their own, and the definitions of the tapped tables
-- as the pipeline last saw them.
create table if not exists graphtap.positions (
  pipeline text,
  destination text,
  checkpoint text not null,
  primary key (pipeline, destination)
);

-- Feeds that `verify --repair` wants reloaded, unless they have been since `epoch`.
create table if not exists graphtap.repairs (
  pipeline text,
  feed text,
  epoch bigint not null,
  primary key (pipeline, feed)
);

-- Gets autovacuum off a table, which takes a wait past deadlock_timeout. Waiting for this lock
-- holds up no reads or writes, unlike the stronger one that follows.
create or replace function graphtap.reserve(target regclass)
returns void language plpgsql set search_path = pg_catalog, pg_temp set lock_timeout = 0 as $$
begin
  perform set_config('lock_timeout', (setting::int + 500)::text, true)
     from pg_settings where name = 'deadlock_timeout';
  execute format('lock table %s in share update exclusive mode', target);
end $$;

-- Makes the WAL carry every change to one table, in whole rows. The lock that this takes waits for any
-- transaction that has already written to the table, whose rows would be in neither the load nor the WAL.
create or replace function graphtap.tap(slot text, schema_name text, table_name text, reader text)
returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp set lock_timeout = '200ms' as $$
#variable_conflict use_column
declare
  qualified text := format('%I.%I', tap.schema_name, tap.table_name);
  target regclass;
  identity_now "char";
  needs_grant boolean;
  renamed name;
  member oid;
begin
  if tap.slot !~ '^graphtap_' or not (tap.schema_name ~ '^sgd[0-9]+$'
      or tap.schema_name = 'subgraphs' and tap.table_name in ('head', 'deployment')) then
    raise exception 'graphtap.tap is only for graph-node''s entity tables';
  end if;
  -- The name is resolved again, since a prune may have swapped the table during the wait.
  perform graphtap.reserve(qualified::regclass);
  target := qualified::regclass;
  identity_now := (select relreplident from pg_class where oid = target);
  needs_grant := not has_table_privilege(tap.reader, target, 'select');
  if identity_now = 'f' then
    execute format('lock table %s in share row exclusive mode', target);
  else
    execute format('alter table %s replica identity full', target);
  end if;

  if not exists (select from pg_publication where pubname = tap.slot) then
    select p.pubname into renamed from graphtap.tapped t
      join pg_publication_rel r on r.oid = t.membership join pg_publication p on p.oid = r.prpubid
     where t.slot = tap.slot;
    execute case when found then format('alter publication %I rename to %I', renamed, tap.slot)
                 else format('create publication %I', tap.slot) end;
  end if;
  if exists (select from pg_publication where pubname = tap.slot
                and (pubviaroot or not (pubinsert and pubupdate and pubdelete and pubtruncate))) then
    execute format('alter publication %I set (publish = %L, publish_via_partition_root = false)',
                   tap.slot, 'insert, update, delete, truncate');
  end if;
  -- Row filters and column lists, and the columns that hold them, exist from Postgres 15.
  if exists (select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
              where p.pubname = tap.slot and r.prrelid = target
                and jsonb_strip_nulls(to_jsonb(r)) ?| '{prqual,prattrs}') then
    execute format('alter publication %I drop table only %s', tap.slot, target);
  end if;
  if not exists (select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
                  where p.pubname = tap.slot and r.prrelid = target) then
    execute format('alter publication %I add table only %s', tap.slot, target);
  end if;
  select r.oid into member from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
   where p.pubname = tap.slot and r.prrelid = target;

  if not has_schema_privilege(tap.reader, tap.schema_name, 'usage') then
    execute format('grant usage on schema %I to %I', tap.schema_name, tap.reader);
  end if;
  if needs_grant then
    execute format('grant select on %s to %I', target, tap.reader);
  end if;
  insert into graphtap.tapped as t
  select tap.slot, tap.schema_name, tap.table_name, member, pg_current_wal_insert_lsn(), tap.reader,
         needs_grant or coalesce(bool_or(o.granted and o.reader = tap.reader), false),
         coalesce(min(o.identity_before::text)::"char", identity_now)
    from graphtap.tapped o where o.schema_name = tap.schema_name and o.table_name = tap.table_name
  on conflict (slot, schema_name, table_name) do update
     set membership = excluded.membership, reader = excluded.reader, dropped_in = null,
         granted = excluded.granted,
         -- A table replaced within this very transaction has missed nothing.
         since = case when t.dropped_in = pg_current_xact_id() then t.since else excluded.since end;
end $$;
comment on function graphtap.tap is 'revision 2';

-- Undoes graphtap.tap, as far as no other pipeline needs it.
create or replace function graphtap.untap(slot text, schema_name text, table_name text)
returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp set lock_timeout = '200ms' as $$
#variable_conflict use_column
declare
  qualified text := format('%I.%I', untap.schema_name, untap.table_name);
  target regclass := to_regclass(qualified);
  was graphtap.tapped;
begin
  -- The table is locked before its record, as the guard locks them. A prune may swap it meanwhile.
  if target is not null and exists (select from graphtap.tapped
      where (slot, schema_name, table_name) = (untap.slot, untap.schema_name, untap.table_name)) then
    perform graphtap.reserve(target);
    target := to_regclass(qualified);
  end if;
  delete from graphtap.tapped
   where (slot, schema_name, table_name) = (untap.slot, untap.schema_name, untap.table_name)
  returning * into was;
  if not found or target is null or was.slot !~ '^graphtap_' or was.schema_name !~ '^(sgd[0-9]+|subgraphs)$' then
    return;
  end if;
  if exists (select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
              where p.pubname = was.slot and r.prrelid = target) then
    execute format('alter publication %I drop table only %s', was.slot, target);
  end if;
  if was.identity_before = 'd' and not exists (select from graphtap.tapped
      where (schema_name, table_name) = (was.schema_name, was.table_name)) then
    execute format('alter table %s replica identity default', target);
  end if;
  if was.granted and to_regrole(quote_ident(was.reader)) is not null then
    if not exists (select from graphtap.tapped
        where (schema_name, table_name, reader) = (was.schema_name, was.table_name, was.reader)) then
      execute format('revoke select on %s from %I', target, was.reader);
    end if;
    if was.schema_name <> 'subgraphs' and not exists (select from graphtap.tapped
        where (schema_name, reader) = (was.schema_name, was.reader)) then
      execute format('revoke usage on schema %I from %I', was.schema_name, was.reader);
    end if;
  end if;
end $$;

-- Drops a pipeline's publication once its tables are untapped.
create or replace function graphtap.unpublish(slot text)
returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  if slot ~ '^graphtap_' then
    execute format('drop publication if exists %I', slot);
  end if;
end $$;

revoke all on function graphtap.tap, graphtap.untap, graphtap.unpublish, graphtap.reserve
  from public;
