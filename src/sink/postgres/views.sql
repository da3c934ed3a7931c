-- What depends on the columns $2 of the table $1, as JSON: the views, each after those that it
-- reads, with the statements that make them again; and what cannot be made again.
with recursive direct as (
  select classid, objid, objsubid, a.attnum from pg_depend
  join pg_attribute a on (a.attrelid, a.attnum) = (refobjid, refobjsubid)
  where refclassid = 'pg_class'::regclass and refobjid = $1::regclass
    and a.attname in (select json_array_elements_text($2))),
reached (oid, depth) as (
  select ev_class, 1 from direct join pg_rewrite r on (classid, objid) = ('pg_rewrite'::regclass, r.oid)
  where rulename = '_RETURN'
  union
  select ev_class, depth + 1 from reached
  join pg_depend on (refclassid, refobjid) = ('pg_class'::regclass, reached.oid)
  join pg_rewrite r on (classid, objid) = ('pg_rewrite'::regclass, r.oid)
  where rulename = '_RETURN' and ev_class <> reached.oid and depth < 100),
views as (
  select c.*, c.oid::regclass::text as name, depth,
         case relkind when 'm' then 'materialized view' else 'view' end as kind
  from (select oid, max(depth) as depth from reached group by oid) deepest join pg_class c using (oid)),
-- The rules and triggers of those views go and come with them.
parts (classid, objid) as (
  select 'pg_rewrite'::regclass, oid from pg_rewrite where ev_class in (select oid from views)
  union all
  select 'pg_trigger'::regclass, oid from pg_trigger where tgrelid in (select oid from views)),
blockers (what) as (
  select pg_describe_object(classid, objid, objsubid) from direct
  where (classid, objid) not in (table parts)
    and (classid::regclass::text in ('pg_policy', 'pg_trigger', 'pg_proc', 'pg_rewrite', 'pg_publication_rel')
         or classid = 'pg_class'::regclass and objsubid > 0
         or classid = 'pg_attrdef'::regclass and attnum <> (select adnum from pg_attrdef where oid = objid))
  union
  select pg_describe_object(classid, objid, objsubid) from views v
  join pg_type t on t.oid = v.reltype
  join pg_depend on (refclassid, refobjid) in
       (('pg_class'::regclass, v.oid), ('pg_type'::regclass, t.oid), ('pg_type'::regclass, t.typarray))
  where (deptype = 'n' or classid = 'pg_statistic_ext'::regclass) and (classid, objid) not in (table parts)
    and not (classid = 'pg_class'::regclass and objid in (select oid from views))
  union
  select format('%s %s, which the sink''s role may not drop and create as %s', kind, name, relowner::regrole)
  from views v
  where not (pg_has_role(relowner, 'usage') and has_schema_privilege(relnamespace, 'create')
             and (has_schema_privilege(relowner, relnamespace, 'create')
                  or (select rolsuper from pg_roles where rolname = current_user)))
     or relpersistence = 't'
     or exists (select from pg_depend where (classid, objid, deptype) = ('pg_class'::regclass, v.oid, 'e')))
select json_build_object('blockers', array(select what from blockers), 'views', array(
  select json_build_object(
    'oid', v.oid::int8,
    'name', name,
    'bare_name', quote_ident(relname),
    'schema', relnamespace::regnamespace,
    'drop', format('drop %s %s', kind, name),
    'create', concat_ws(' ', 'create', kind, relnamespace::regnamespace || '.' || quote_ident(relname),
      'with (' || nullif(array_to_string(reloptions, ', '), '') || ')',
      (select 'tablespace ' || quote_ident(spcname) from pg_tablespace where oid = reltablespace),
      'as', rtrim(pg_get_viewdef(v.oid), ';'), case relkind when 'm' then 'with no data' end),
    'restore', array[format('alter %s %s owner to %s', kind, name, relowner::regrole)]
      || array(select format('revoke all on %s from %s', name, relowner::regrole) where relacl is not null)
      || array(
        select format('grant %s %s on %s to %s %s', privilege_type, '(' || quote_ident(attname) || ')', name,
                      coalesce(nullif(grantee, 0)::regrole::text, 'public'),
                      case when is_grantable then 'with grant option' end)
        from (select null::name, relacl union all
              select attname, attacl from pg_attribute where attrelid = v.oid) acls (attname, acl),
             aclexplode(acl))
      || array(
        select format('comment on %s is %L', case objsubid when 0 then kind || ' ' || name
                 else format('column %s.%I', name, attname) end, description)
        from pg_description left join pg_attribute on (attrelid, attnum) = (objoid, objsubid)
        where (classoid, objoid) = ('pg_class'::regclass, v.oid))
      || array(
        select format('alter view %s alter %I set default %s', name, attname, pg_get_expr(adbin, adrelid))
        from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum) where adrelid = v.oid)
      || array(select pg_get_triggerdef(oid) from pg_trigger where tgrelid = v.oid)
      || array(select pg_get_ruledef(oid) from pg_rewrite where ev_class = v.oid and rulename <> '_RETURN')
      || array(select pg_get_indexdef(indexrelid) from pg_index where indrelid = v.oid)
      || array(select 'refresh materialized view ' || name where relkind = 'm' and relispopulated))
  from views v order by depth, v.oid))::text
