-- The guard: when pruning swaps a rebuilt table in, it taps the new table within the swap's own
-- transaction. Only a superuser can install it.

-- The guard runs with a superuser's rights, so no lesser role may own what it touches.
do $$ begin
  if not (select rolsuper from pg_namespace n join pg_roles r on r.oid = nspowner
           where nspname = 'graphtap') then
    raise exception 'the schema graphtap belongs to a role that is no superuser'
      using hint = 'Run `graphtap delete` for each pipeline as that role, then try again.';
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

drop event trigger if exists graphtap_guard_drop;
create event trigger graphtap_guard_drop on sql_drop
  when tag in ('DROP TABLE') execute function graphtap.guard();
drop event trigger if exists graphtap_guard;
create event trigger graphtap_guard on ddl_command_end
  when tag in ('ALTER TABLE') execute function graphtap.guard();
