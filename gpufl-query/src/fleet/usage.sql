-- GPU time used and wasted, by process, GPU and stack. DuckDB runs this in a folder that has:
--
--   files.csv    the table, recording and path of each Parquet file to read
--   losses.csv   the recording, process and span of each loss of GPU work
--
-- The variables `since` and `until` are set before. All times are nanoseconds. Time is balanced in
-- buckets of five minutes: what was observed of a bucket, less the GPU's work in it, was idle.

SET preserve_insertion_order = false;
CREATE MACRO interval_ns() AS 10_000_000_000;
CREATE MACRO bucket_ns() AS 300_000_000_000;
CREATE MACRO bucket_of(ns) AS ns // bucket_ns();
CREATE MACRO is_selected(ns) AS ns >= getvariable('since') AND ns < getvariable('until');
CREATE MACRO share(part, whole) AS CASE WHEN whole > 0 THEN part / whole ELSE 0 END;

-- DuckDB cannot read an empty list of files, so this stands in for any table that has none.
COPY (
    SELECT 0::BIGINT AS process_id, process_id AS stack_id, process_id AS value,
        process_id AS duration_ns, process_id AS other_processes,
        false AS estimated, TIMESTAMP '2000-01-01' AS start, start AS "time", '' AS host,
        host AS recording_id, host AS device_uuid, host AS profile_type, host AS state
    LIMIT 0
) TO 'none.parquet';
CREATE TABLE files AS FROM read_csv('files.csv', auto_detect = false,
    columns = {name: 'VARCHAR', recording: 'VARCHAR', path: 'VARCHAR'});
CREATE MACRO paths(wanted) AS (
    SELECT coalesce(list(path), ['none.parquet']) FROM files WHERE name = wanted);
CREATE MACRO rows_of(variable) AS TABLE
    FROM read_parquet(getvariable(variable), hive_partitioning = false);
SET VARIABLE aggregates = paths('aggregates');
SET VARIABLE coverage = paths('coverage');

-- The one pass over the aggregates. A launch with no GPU is work that was not timed.
CREATE TABLE work AS
SELECT recording_id AS recording, process_id AS process, bucket_of(start_ns) AS bucket,
    device_uuid AS gpu, profile_type AS type, stack_id AS stack,
    sum(value)::DOUBLE AS ns,
    bool_or(estimated) AS estimated, min(start_ns) AS begins, max(start_ns) + interval_ns() AS ends
FROM (
    SELECT *, epoch_ns(start) AS start_ns FROM rows_of('aggregates')
    WHERE profile_type IN ('gpu-time', 'cpu-time', 'sync-wait')
        OR profile_type = 'launches' AND device_uuid IS NULL
)
WHERE is_selected(start_ns)
GROUP BY ALL;

-- The time that each process spent in each state. Rows of one state do not overlap, so a group that
-- crosses the edge of a bucket is a single row.
CREATE TABLE states AS
WITH stretches AS (
    SELECT recording_id AS recording, host, process_id AS process, state,
        bucket_of(row_begins) AS first_bucket, bucket_of(row_ends - 1) AS last_bucket,
        sum(row_ends - row_begins)::BIGINT AS ns, min(row_begins) AS begins, max(row_ends) AS ends
    FROM (
        SELECT *, greatest(epoch_ns(start), getvariable('since')) AS row_begins,
            least(epoch_ns(start) + duration_ns, getvariable('until')) AS row_ends
        FROM rows_of('coverage')
    )
    WHERE row_begins < row_ends AND state NOT IN ('window', 'not_started', 'exited')
    GROUP BY ALL
), pieces AS (
    SELECT *, greatest(begins, bucket * bucket_ns()) AS piece_begins,
        least(ends, (bucket + 1) * bucket_ns()) AS piece_ends
    FROM (SELECT *, unnest(generate_series(first_bucket, last_bucket)) AS bucket FROM stretches)
)
SELECT recording, host, process, bucket, state, piece_begins AS begins, piece_ends AS ends,
    CASE WHEN first_bucket = last_bucket THEN ns ELSE piece_ends - piece_begins END AS ns
FROM pieces;

-- An interval is stored some seconds after it ends, and its coverage may be stored first. So the
-- last 15 s of a recording count as observed only as far as its aggregates go.
CREATE TABLE horizons AS
SELECT recording, CASE WHEN covered < getvariable('until')
    THEN greatest(summed, covered - 15_000_000_000) ELSE covered END AS horizon
FROM (SELECT recording, max(ends) AS covered FROM states GROUP BY ALL)
LEFT JOIN (SELECT recording, max(ends) AS summed FROM work GROUP BY ALL) USING (recording);

-- Estimates show that windows came. Where they are missing the windows may have been empty, and only
-- those recordings have their many windows read.
CREATE TABLE estimates AS
SELECT recording, process, bucket, max(ends) AS ends
FROM work WHERE type = 'gpu-time' AND estimated GROUP BY ALL;
SET VARIABLE coverage = (
    SELECT coalesce(list(path), ['none.parquet']) FROM files
    WHERE name = 'coverage' AND recording IN (
        SELECT recording FROM states LEFT JOIN estimates USING (recording, process, bucket)
        WHERE state = 'sampled' AND (estimates.ends IS NULL OR estimates.ends < states.ends)));
INSERT INTO estimates
SELECT recording_id, process_id, bucket_of(epoch_ns(start)), max(epoch_ns(start) + duration_ns)
FROM rows_of('coverage') WHERE state = 'window' AND is_selected(epoch_ns(start)) GROUP BY ALL;

-- The time between windows is observed through their weights. It gets its aggregates only once the
-- next window has come, so it counts as far as there is a window or an estimate.
CREATE TABLE claims AS
WITH sums AS (
    SELECT recording, host, process, bucket, min(begins) AS begins, max(ends) AS ends,
        sum(ns) AS held,
        coalesce(sum(ns) FILTER (state = 'traced'), 0) AS traced,
        coalesce(sum(ns) FILTER (state = 'sampled'), 0) AS sampled,
        max(ends) FILTER (state = 'sampled') AS sampled_until
    FROM states GROUP BY ALL
), reach AS (
    SELECT recording, process, bucket,
        max(max(ends)) OVER (PARTITION BY recording, process) AS estimated_until
    FROM estimates GROUP BY recording, process, bucket
)
SELECT recording, host, process, bucket, begins, ends, held,
    CASE WHEN estimated_until IS NULL THEN 0
        ELSE greatest(0, sampled - greatest(0, sampled_until - estimated_until)) END AS estimated,
    greatest(0, least(traced + estimated, held - greatest(0, ends - horizon))) AS observed,
    held - traced - estimated AS hidden
FROM sums JOIN horizons USING (recording) LEFT JOIN reach USING (recording, process, bucket);

-- Two recordings that trace one process at once store the same work. The one that saw more counts.
CREATE TABLE duplicates AS
SELECT recording, process, bucket FROM claims
WINDOW rivals AS (PARTITION BY process, bucket)
QUALIFY sum(observed) OVER rivals > max(ends) OVER rivals - min(begins) OVER rivals + 2_000_000
    AND row_number() OVER (rivals ORDER BY observed DESC, recording) > 1;
CREATE VIEW own_work AS FROM work ANTI JOIN duplicates USING (recording, process, bucket);

CREATE TABLE lossy AS
SELECT recording, process, unnest(generate_series(bucket_of(begins), bucket_of(ends))) AS bucket
FROM read_csv('losses.csv', auto_detect = false,
    columns = {recording: 'VARCHAR', process: 'BIGINT', begins: 'BIGINT', ends: 'BIGINT'});

CREATE TABLE lives AS
SELECT host, process, bucket, min(begins) AS begins, max(ends) AS ends,
    least(sum(held), max(ends) - min(begins)) AS held, sum(observed) AS observed,
    sum(hidden) > 0 AS is_hidden,
    bool_or((recording, process, bucket) IN (SELECT (recording, process, bucket) FROM lossy)
        OR (recording, bucket) IN (SELECT (recording, bucket) FROM lossy WHERE process IS NULL)
    ) AS is_lossy
FROM claims ANTI JOIN duplicates USING (recording, process, bucket)
GROUP BY host, process, bucket;

-- Processes that NVML saw on a GPU, and the recording did not follow. Early recordings lack the column.
SET VARIABLE samples = (
    SELECT list_append(list(path), 'none.parquet')
    FROM (SELECT min(path) AS path FROM files WHERE name = 'device_metrics' GROUP BY recording));
SET VARIABLE device_metrics = (
    SELECT coalesce(list(path), ['none.parquet']) FROM files
    WHERE name = 'device_metrics' AND recording IN (
        SELECT recording FROM parquet_schema(getvariable('samples')) AS fields
        JOIN files ON path = file_name WHERE fields.name = 'other_processes'));
CREATE TABLE strangers AS
SELECT recording_id AS recording, device_uuid AS gpu, bucket_of(epoch_ns("time")) AS bucket,
    max(other_processes) AS others
FROM rows_of('device_metrics')
WHERE other_processes > 0 AND is_selected(epoch_ns("time"))
GROUP BY ALL;

-- A process has the GPUs that it worked on, or else those on which NVML listed it. The lists are
-- large, and are read only for the recordings that need them.
CREATE TABLE worked_on AS SELECT DISTINCT process, gpu FROM work WHERE type = 'gpu-time';
SET VARIABLE process_metrics = (
    SELECT coalesce(list(path), ['none.parquet']) FROM files
    WHERE name = 'process_metrics' AND recording IN (
        SELECT recording FROM claims ANTI JOIN worked_on USING (process)
        UNION SELECT recording FROM strangers));
CREATE TABLE listed AS
SELECT DISTINCT recording_id AS recording, host, process_id AS process, device_uuid AS gpu
FROM rows_of('process_metrics') WHERE is_selected(epoch_ns("time"));
CREATE TABLE gpus AS
FROM worked_on UNION SELECT process, gpu FROM listed ANTI JOIN worked_on USING (process);

CREATE TABLE uses AS
SELECT host, process, gpu, bucket, begins, ends, coalesce(held, 0) AS held,
    coalesce(observed, 0) AS observed, is_hidden, is_lossy, coalesce(ns, 0) AS gpu_time,
    coalesce(estimated, false) AS estimated
FROM (FROM lives JOIN gpus USING (process))
FULL JOIN (
    SELECT process, gpu, bucket, sum(ns) AS ns, bool_or(estimated) AS estimated
    FROM own_work WHERE type = 'gpu-time' GROUP BY ALL
) USING (process, gpu, bucket);

-- Where work may have run unseen, nothing is idle.
CREATE TABLE blind AS
SELECT gpu, bucket FROM uses GROUP BY ALL
HAVING bool_or(is_lossy) OR bool_or(is_hidden) AND count(*) > 1
UNION
-- In a container NVML does not know the recorded processes, and counts each as a stranger.
SELECT gpu, bucket FROM strangers JOIN uses USING (gpu, bucket)
GROUP BY recording, gpu, bucket, others
HAVING others > count(*) FILTER ((recording, process) NOT IN (SELECT (recording, process) FROM listed))
UNION
-- An untraced process whose GPU is not known may use any of its host's.
SELECT gpu, bucket FROM uses SEMI JOIN (
    FROM lives ANTI JOIN gpus USING (process)
    WHERE is_hidden AND (host NOT IN (SELECT host FROM listed)
        OR process IN (SELECT process FROM work WHERE type = 'launches'))
) AS untraced USING (host, bucket);

-- Processes may share a GPU, whose time counts once. Each adds the part of its life that no earlier
-- one covers. The GPU's busy time is split by their work, and the rest by their time without work.
CREATE TABLE balance AS
WITH parts AS (
    SELECT *, greatest(0, ends - greatest(begins, max(ends) OVER (PARTITION BY gpu, bucket
        ORDER BY begins, process ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))) AS added,
        greatest(0, observed - gpu_time) AS slack
    FROM uses
), totals AS (
    SELECT gpu, bucket, sum(least(held, added)) AS all_held, sum(gpu_time) AS all_gpu_time,
        least(all_gpu_time, CASE WHEN all_held > 0 THEN all_held ELSE bucket_ns() END) AS busy,
        CASE WHEN (gpu, bucket) IN (SELECT (gpu, bucket) FROM blind) THEN 0
            ELSE greatest(0, sum(least(observed, added)) - busy) END AS idle,
        sum(slack) AS all_slack
    FROM parts GROUP BY gpu, bucket
), split AS (
    SELECT *, busy * share(gpu_time, all_gpu_time) AS used, idle * share(slack, all_slack) AS wasted,
        greatest(0, held - used - wasted) AS rest
    FROM parts JOIN totals USING (gpu, bucket)
)
SELECT process, gpu, bucket, observed, estimated, used, wasted,
    greatest(0, all_held - busy - idle) * share(rest, sum(rest) OVER (PARTITION BY gpu, bucket))
        AS unobserved
FROM split;

COPY (
    SELECT process, gpu, sum(used)::DOUBLE AS used, sum(wasted)::DOUBLE AS wasted,
        sum(unobserved)::DOUBLE AS unobserved, bool_or(estimated) AS estimated
    FROM balance GROUP BY ALL ORDER BY ALL
) TO 'processes.json';

-- Aggregates do not say what ran during a gap, only that the GPU is busy while the program waits for
-- it. So a bucket's idle time is spread evenly over the rest of the program's time, and a stack gets
-- the part for its CPU time. A wait that spins has CPU time too, so waits count as negative.
COPY (
    -- What ran before the process began to use the GPU, such as its imports, idled no GPU.
    WITH calls AS (
        SELECT process, bucket, stack, type, ns * share(greatest(0,
            least(own_work.ends, lives.ends) - greatest(own_work.begins, lives.begins)),
            least(own_work.ends - own_work.begins, lives.ends - lives.begins)) AS ns
        FROM own_work JOIN lives USING (process, bucket) WHERE type IN ('cpu-time', 'sync-wait')
    ), host_time AS (
        SELECT process, bucket, coalesce(sum(ns) FILTER (type = 'cpu-time'), 0) AS cpu,
            coalesce(sum(ns) FILTER (type = 'sync-wait'), 0) AS waited
        FROM calls GROUP BY ALL
    ), rates AS (
        SELECT process, gpu, bucket, wasted / greatest(greatest(observed, cpu) - waited, wasted) AS rate
        FROM balance JOIN host_time USING (process, bucket) WHERE wasted > 0
    )
    SELECT process, gpu, stack, sum(ns)::DOUBLE AS used, 0::DOUBLE AS wasted,
        bool_or(estimated) AS estimated
    FROM own_work WHERE type = 'gpu-time' GROUP BY ALL
    UNION ALL
    SELECT process, rates.gpu, stack, 0, sum(rate * CASE type WHEN 'cpu-time' THEN ns ELSE -ns END), false
    FROM calls JOIN rates USING (process, bucket) GROUP BY process, rates.gpu, stack
) TO 'stacks.json';
