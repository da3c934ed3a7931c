-- The guard: when pruning swaps a rebuilt table in, it taps the new table within the swap's own
-- transaction.

-- The guard runs with the rights of whoever installs it. So whoever owns what it touches must have
-- those rights already.
do $$
declare
  lesser regrole;
begin
  select o.owner into lesser
    from pg_catalog.pg_namespace n, lateral (
         select n.nspowner
         union select proowner from pg_catalog.pg_proc where pronamespace = n.oid
                  and proname in ('tap', 'untap', 'unpublish', 'reserve', 'guard')
         union select relowner from pg_catalog.pg_class where relnamespace = n.oid and relname = 'tapped'
       ) o (owner)
   where n.nspname = 'graphtap' and not pg_catalog.pg_has_role(o.owner, current_user, 'member');
  if found then
    raise exception 'the schema graphtap belongs to %, which is no superuser and lacks the rights of %',
      lesser, current_user
      using hint = 'Run this as that role. Or run `graphtap delete` for each pipeline as that role, then try again.';
  end if;
end $$;

create or replace function graphtap.guard() returns event_trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp set lock_timeout = '200ms' as $$
declare
  swapped graphtap.tapped;
begin
  if tg_event = 'sql_drop' then
    update graphtap.tapped t set dropped_in = pg_current_xact_id()
      from pg_event_trigger_dropped_objects() d
     where d.classid = 'pg_publication_rel'::regclass and d.objid = t.membership;
  elsif coalesce(current_setting('graphtap.guarding', true), '') <> 'on' then
    -- graphtap.tap alters the table too, which must not bring the guard back here.
    perform set_config('graphtap.guarding', 'on', true);
    for swapped in
      select * from graphtap.tapped
       where dropped_in = pg_current_xact_id()
         and to_regclass(format('%I.%I', schema_name, table_name)) is not null
    loop
      perform graphtap.tap(swapped.slot, swapped.schema_name, swapped.table_name, swapped.reader);
    end loop;
    perform set_config('graphtap.guarding', 'off', true);
  end if;
exception when others then
  -- graph-node's transaction must go on. graphtap notices the untapped table, and catches up.
  raise warning 'graphtap could not follow a table swap: %', sqlerrm;
end $$;

-- Postgres lets only a superuser create event triggers. Most managed servers let their administrator.
do $$ begin
  drop event trigger if exists graphtap_guard_drop;
  create event trigger graphtap_guard_drop on sql_drop
    when tag in ('DROP TABLE') execute function graphtap.guard();
  drop event trigger if exists graphtap_guard;
  create event trigger graphtap_guard on ddl_command_end
    when tag in ('ALTER TABLE') execute function graphtap.guard();
exception when insufficient_privilege then
  raise warning 'the guard was not installed: %', sqlerrm
    using hint = 'graphtap is exact without it, but each prune rebuild costs a catch-up or a reload.';
end $$;
