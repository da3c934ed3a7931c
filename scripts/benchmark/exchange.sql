-- An exchange's subgraph, for joins and aggregates. It builds on writes.sql. Numbers have at most
-- 28 digits, so that their sums fit Flink's DECIMAL.

create schema sgd1;

create table sgd1.token (
  vid bigint primary key, block_range int4range not null, id text not null, symbol text not null);
create table sgd1.pool (
  vid bigint primary key, block_range int4range not null, id text not null,
  token_0 text not null, token_1 text not null);
create table sgd1.stake (
  vid bigint primary key, block_range int4range not null, id text not null,
  pool text not null, amount numeric not null);
create table sgd1.swap (
  vid bigint primary key, "block$" integer not null, id text not null,
  pool text not null, amount numeric not null, calldata bytea);

-- Those of graph-node's indexes that its writes and graphtap's reads use.
create index on sgd1.stake (id);
create index on sgd1.stake using brin (
  lower(block_range) int4_minmax_multi_ops, coalesce(upper(block_range), 2147483647) int4_minmax_multi_ops,
  vid int8_minmax_multi_ops);
create index on sgd1.stake (coalesce(upper(block_range), 2147483647))
  where coalesce(upper(block_range), 2147483647) < 2147483647;
create index on sgd1.swap ("block$");

-- Each entity's latest state under its own name, so that Postgres can run a transform's SQL.
create view token as select * from sgd1.token where upper_inf(block_range);
create view pool as select * from sgd1.pool where upper_inf(block_range);
create view stake as select * from sgd1.stake where upper_inf(block_range);
create view swap as select * from sgd1.swap;

create function bench.id(n bigint) returns text
return '0x' || encode(bench.address(n), 'hex');

-- Of the text, since hashint8 gives many vids the same hash, and each engine breaks ties its own way.
create function bench.hash(n bigint) returns bigint
return hashtextextended(n::text, 0) & 9223372036854775807;

create function bench.pool_of(n bigint) returns text
return bench.id(-1 - bench.hash(n) % 1000);

create function bench.amount(vid bigint) returns numeric
return bench.hash(vid)::numeric * 1000000007;

insert into sgd1.token
select (1::bigint << 32) + n, '[1,)', bench.id(-10000 - n), 'TOKEN' || n from generate_series(0, 199) n;
insert into sgd1.pool
select (1::bigint << 32) + n, '[1,)', bench.id(-1 - n), bench.id(-10000 - n % 200), bench.id(-10000 - n % 199)
from generate_series(0, 999) n;

-- A swap's calldata is a slice of this megabyte, so neither a row nor a page of rows compresses.
create table bench.noise (bytes bytea);
alter table bench.noise alter bytes set storage external;
insert into bench.noise select string_agg(sha512(int8send(n)), '') from generate_series(1, 16384) n;

-- So many swaps from the nth of a run of blocks on, each with `width` bytes of calldata.
create procedure bench.add_swaps(first_block integer, per_block integer, first bigint, count integer, width integer)
language plpgsql as $$
declare
  noise bytea := case when width > 0 then (select bytes || '' from bench.noise) end;
begin
  insert into sgd1.swap
  select vid, vid >> 32, bench.id(vid), bench.pool_of(vid), bench.amount(vid),
    substring(noise from 1 + (bench.hash(vid) % (length(noise) - width))::integer for width)
  from generate_series(first, first + count - 1) n, bench.vid(first_block, per_block, n) vid;
end $$;

create procedure bench.add_stakes(entities integer) language sql as $$
  insert into sgd1.stake
  select vid, int4range((vid >> 32)::integer, null), bench.id(n), bench.pool_of(n), bench.amount(vid)
  from generate_series(0, entities - 1) n, bench.vid(1, 1000, n) vid
$$;

-- One block of a run that goes round all stakes in a scattered order. One change in ten is a delete,
-- and the next round makes that stake again.
create procedure bench.change_stakes(entities integer, first_block integer, per_block integer, block integer)
language plpgsql as $$
declare
  first bigint := (block - first_block)::bigint * per_block;
  stride constant bigint := 15485863;
begin
  execute 'update sgd1.stake set block_range = int4range(lower(block_range), $1)
           where id = any ($2) and upper_inf(block_range)'
  using block, array(select bench.id(n * stride % entities) from generate_series(first, first + per_block - 1) n);
  insert into sgd1.stake
  select vid, int4range(block, null), bench.id(entity), bench.pool_of(entity), bench.amount(vid)
  from generate_series(first, first + per_block - 1) n, bench.vid(first_block, per_block, n) vid,
    lateral (select n * stride % entities) chosen (entity)
  where (entity + n / entities) % 10 > 0;
end $$;
