-- Tables as JSON, from one snapshot. catalog.rs names the tables, and fills in the words in braces.
select (with recursive root as (
  select * from pg_class
  where relname = (asked.name ->> 1)::name
    and relnamespace = (select oid from pg_namespace where nspname = (asked.name ->> 0)::name)),
tree as (
  select oid, relkind, relpersistence from root
  union all
  select c.oid, c.relkind, c.relpersistence
  from tree join pg_inherits on inhparent = tree.oid join pg_class c on c.oid = inhrelid
  where c.relispartition),
constraints as (
  select oid, conparentid from pg_constraint
  where contype = 'f' and (conrelid in (select oid from tree) or confrelid in (select oid from tree)))
select to_json(description)::text from root, lateral (select
  root.oid::int8,
  root.relkind in ('r', 'p') as is_table,
  pg_has_role(root.relowner, 'usage') as owned,
  array(select to_json(c) from (
    select a.attname as name, a.attnum as id, format_type(a.atttypid, a.atttypmod) as full,
           format_type(base, -1) as base,
           modifier >= 0 and not (format_type(base, -1) like 'timestamp%' and modifier >= 6) as limited,
           (a.attnotnull or t.typnotnull) and not a.atthasdef and a.attidentity = ''
             and t.typdefault is null as required,
           a.attgenerated <> '' or a.attidentity = 'a' as generated
    from pg_attribute a join pg_type t on t.oid = a.atttypid,
         coalesce(nullif(t.typbasetype, 0), t.oid) base, greatest(a.atttypmod, t.typtypmod) modifier
    where a.attrelid = root.oid and a.attnum > 0 and not a.attisdropped order by a.attnum) c) as columns,
  array(select attname from pg_attribute where attrelid = root.oid and attgenerated <> '') as computed,
  array(select attname from pg_attribute join pg_collation c on c.oid = attcollation
        where attrelid = root.oid and not c.collisdeterministic) as loosely_collated,
  array(select to_json(p) from (
    select oid::int8, pg_relation_filenode(oid)::int8 as file, {signature} as signature
    from tree part order by oid) p) as parts,
  array(select distinct attname from tree join pg_partitioned_table on partrelid = tree.oid
        join pg_attribute on attrelid = tree.oid and attnum = any (partattrs)) as partitioned_by,
  exists (select from pg_extension where extname = 'timescaledb') as has_timescale,
  array(select attname from pg_index join pg_attribute on attrelid = indrelid and attnum = indkey[0]
        where indrelid = root.oid and indisvalid and indpred is null) as index_starts,
  quote_ident(current_user) as role,
  array(select p from unnest(array['SELECT', 'INSERT', 'UPDATE', 'DELETE']) p
        where not has_table_privilege(root.oid, p)) as missing_privileges,
  array(select oid::regclass from tree where relpersistence <> 'p') as unlogged,
  array(select oid::regclass from tree where relkind = 'f') as foreign_partitions,
  array(select inhrelid::regclass from pg_inherits
        where inhparent = root.oid and root.relkind = 'r' and {is_child}) as children,
  array(select rulename from pg_rewrite
        where ev_class = root.oid and ev_enabled <> 'D' and (is_instead or ev_type <> '4')) as rules,
  array(select tgname from pg_trigger
        where tgrelid = any (array(select oid from tree)) and not tgisinternal and tgenabled <> 'D'
        union select rulename from pg_rewrite where ev_class = root.oid and ev_enabled <> 'D') as triggers,
  case when row_security_active(root.oid) then array(select to_json(p) from (
    select polname as name, polcmd as command, polpermissive as permissive,
           pg_get_expr(polqual, polrelid) = 'true' as shows_all
    from pg_policy where polrelid = root.oid and {binds_role}) p) end as policies,
  array(select to_json(f) from (
    select conname as name, conrelid::regclass as table, outgoing,
           n.nspname as other_schema, other.relname as other_table,
           confdeltype as on_delete, confupdtype as on_update, condeferrable as deferrable,
           array(select attname from pg_attribute where attrelid = confrelid and attnum = any (confkey)) as referenced
    from constraints join pg_constraint k using (oid),
         lateral (select conrelid in (select oid from tree)) side (outgoing),
         pg_class other join pg_namespace n on n.oid = other.relnamespace
    where other.oid = case when outgoing then confrelid else conrelid end
      and k.conparentid not in (select oid from constraints)) f) as foreign_keys,
  array(select to_json(u) from (
    select c.relname as name, i.indisprimary as primary, i.indimmediate as immediate,
           i.indrelid = root.oid and i.indisunique and i.indisvalid and i.indimmediate
             and i.indpred is null and i.indexprs is null as arbiter,
           array(select attname from pg_attribute
                 where attrelid = i.indrelid and attnum = any (i.indkey[0:i.indnkeyatts - 1])
                 order by attnum) as columns,
           array(select attname from pg_attribute a
                 where attrelid = i.indrelid and (attnum = any (i.indkey) or exists (
                   select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid
                     and (refobjid, refobjsubid) = (a.attrelid, a.attnum)))) as reads,
           i.indisunique and to_jsonb(i) ->> 'indnullsnotdistinct' is distinct from 'true' as by_equality,
           exists (select from pg_collation
                   where oid = any (i.indcollation) and not collisdeterministic) as loosely_collated,
           exists (select from pg_depend where deptype = 'n' and (refclassid, refobjid) in
                   (('pg_constraint'::regclass, k.oid), ('pg_class'::regclass, c.oid))) as depended_on
    from pg_index i join pg_class c on c.oid = i.indexrelid
         left join pg_constraint k on k.conrelid = i.indrelid and k.conindid = c.oid and k.contype = 'p'
    where i.indrelid = any (array(select oid from tree)) and (i.indisunique or i.indisexclusion)
      and (i.indrelid = root.oid or not c.relispartition)
    order by i.indisprimary desc, c.oid) u) as indexes) description)
from json_array_elements(current_setting('graphtap.tables')::json) with ordinality asked (name, place)
order by asked.place
