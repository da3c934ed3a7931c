-- graphtap's functions act with the rights of whoever runs this, which must include owning
-- graph-node's tables. The administrator of a managed server can give itself those.
do $$
declare
  graph_node regrole := (select relowner from pg_catalog.pg_class c
                           join pg_catalog.pg_namespace n on n.oid = c.relnamespace
                          where n.nspname = 'subgraphs' and c.relname = 'head');
begin
  if not pg_catalog.pg_has_role(graph_node, 'usage') then
    raise exception 'the role % does not have the rights of %, which owns graph-node''s tables',
      current_user, graph_node
      using hint = format('Run `GRANT %s TO %I`, then try again.', graph_node, current_user);
  end if;
end $$;
