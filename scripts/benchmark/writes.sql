-- Bulk writes in graph-node's pattern. Every value follows from a row's number, so two databases
-- that get the same calls hold the same data.

create schema bench;

create function bench.number(version bigint, salt integer) returns numeric
return (hashint8extended(version, salt) & 9223372036854775807)::numeric;

create function bench.address(n bigint) returns bytea
return substring(sha256(int8send(n)) for 20);

-- BigInts of 38, 57 and 76 digits, and BigDecimals of graph-node's 34.
create function bench.big_decimal(version bigint, salt integer) returns numeric
return trim_scale(bench.number(version, salt) * (hashint8extended(version, -salt) & 1125899906842623) * 1e-22);

create function bench.pool(vid bigint, entity bigint) returns table (
  vid bigint, block_range int4range, id bytea, token_0 bytea, token_1 bytea, name text,
  fee_tier integer, tick integer, liquidity numeric, sqrt_price numeric, fee_growth numeric,
  tx_count numeric, token_0_price numeric, token_1_price numeric, volume_usd numeric,
  total_value_locked_usd numeric
) language sql immutable as $$
  select vid, int4range((vid >> 32)::integer, null), bench.address(entity),
    bench.address(-1 - entity % 5003), bench.address(-1 - entity % 4999), 'Pool ' || entity::text,
    (entity % 20 * 500)::integer, hashint8(vid) % 887272,
    bench.number(vid, 1) * bench.number(vid, 2),
    bench.number(vid, 3) * bench.number(vid, 4) * bench.number(vid, 5),
    bench.number(vid, 6) * bench.number(vid, 7) * bench.number(vid, 8) * bench.number(vid, 9),
    (vid >> 32)::numeric, bench.big_decimal(vid, 10), bench.big_decimal(vid, 11),
    bench.big_decimal(vid, 12), bench.big_decimal(vid, 13)
$$;

-- The vid of the nth row of a run of blocks.
create function bench.vid(first_block integer, per_block integer, n bigint) returns bigint
return ((first_block + n / per_block) << 32) + n % per_block;

create procedure bench.move_head(deployment integer, block integer) language sql as $$
  update subgraphs.head set block_number = block, block_hash = sha256(int4send(block)) where id = deployment
$$;

-- Creates the entities, a thousand to a block from block 1 on.
create procedure bench.create_entities(target text, entities integer) language plpgsql as $$
begin
  execute format(
    'insert into %s select p.* from generate_series(0, $1 - 1) n, bench.pool(bench.vid(1, 1000, n), n) p',
    target) using entities;
end $$;

-- One block of the run of updates that began at first_block, into one table: it closes the live
-- versions, then inserts the new ones. The run goes round all entities in a scattered order.
create procedure bench.update_entities(target text, entities integer, first_block integer, per_block integer, block integer)
language plpgsql as $$
declare
  first bigint := (block - first_block)::bigint * per_block;
  stride constant bigint := 15485863;
begin
  execute format('update %s set block_range = int4range(lower(block_range), $1) where vid = any ($2)', target)
  using block, array(
    select case when n < entities then bench.vid(1, 1000, n * stride % entities)
                else bench.vid(first_block, per_block, n - entities) end
    from generate_series(first, first + per_block - 1) n);
  execute format(
    'insert into %s select p.* from generate_series($1, $1 + $2 - 1) n, bench.pool(bench.vid($3, $2, n), n * $4 %% $5) p',
    target) using first, per_block, first_block, stride, entities;
end $$;

-- A block that a reorg will replace. It updates the entities of the block before once more.
create procedure bench.write_doomed_block(block integer, per_block integer) language plpgsql as $$
declare
  first constant bigint := bench.vid(block - 1, 1, 0);
begin
  with closed as (
    update sgd1.pool t set block_range = int4range(block - 1, block)
    where vid between first and first + per_block - 1 returning t)
  insert into sgd1.pool select next.* from closed, jsonb_populate_record(
    t, jsonb_build_object('vid', (t).vid + (1::bigint << 32), 'block_range', int4range(block, null))) next;
  update subgraphs.head set block_number = block, block_hash = sha256(int4send(-block)) where id = 1;
end $$;

create procedure bench.revert_block(block integer) language plpgsql as $$
begin
  update subgraphs.deployment set reorg_count = reorg_count + 1 where id = 1;
  call bench.move_head(1, block - 1);
  delete from sgd1.pool where vid between bench.vid(block, 1, 0) and bench.vid(block + 1, 1, 0);
  update sgd1.pool set block_range = int4range(block - 1, null)
  where vid between bench.vid(block - 1, 1, 0) and bench.vid(block, 1, 0) and upper(block_range) = block;
end $$;
