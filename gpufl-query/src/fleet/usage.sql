-- GPU time used and wasted, by process, GPU and line. DuckDB runs this in a folder whose files.csv names
-- files of `rollups`, which hold the selected time once.
--
-- The variables `until` and `lookahead` and the macro `bucket_ns` are set before. All times are
-- nanoseconds. Time is balanced in buckets: what was observed of one, less the GPU's work in it, was idle.

SET preserve_insertion_order = false;
CREATE MACRO bucket_of(ns) AS ns // bucket_ns();
CREATE MACRO share(part, whole) AS CASE WHEN whole > 0 THEN part / whole ELSE 0 END;

SET VARIABLE files = (SELECT list(path) FROM read_csv('files.csv', auto_detect = false, columns = {path: 'VARCHAR'}));
CREATE VIEW rollups AS
SELECT *, recording_id AS recording, process_id AS process, device_uuid AS gpu,
    epoch_ns(start) AS begins, begins + duration_ns AS ends, bucket_of(begins) AS bucket
FROM read_parquet(getvariable('files'), hive_partitioning = false);

-- The first of two passes leaves out the lines.
CREATE TABLE sums AS
SELECT recording, host, process, gpu, measure, bucket, begins, ends, sum(value::DOUBLE) AS ns,
    max(value) AS most, bool_or(estimated) AS estimated
FROM rollups GROUP BY ALL;
CREATE VIEW work AS FROM sums WHERE measure IN ('gpu-time', 'overlap', 'cpu-time', 'sync-wait', 'launches');
CREATE VIEW states AS FROM sums WHERE measure IN ('traced', 'sampled', 'untraced');

-- An interval is stored some seconds after it ends, and its coverage may be stored first. So the
-- last 15 s of a recording count as observed only as far as its aggregates go.
CREATE TABLE horizons AS
SELECT recording, CASE WHEN covered < getvariable('until')
    THEN greatest(summed, covered - 15_000_000_000) ELSE covered END AS horizon
FROM (SELECT recording, max(ends) AS covered FROM states GROUP BY ALL)
LEFT JOIN (SELECT recording, max(ends) AS summed FROM work GROUP BY ALL) USING (recording);

-- The time between windows is observed through their weights. It gets its aggregates only once the
-- next window has come, so it counts as far as there is a window or an estimate.
CREATE TABLE claims AS
WITH spent AS (
    SELECT recording, host, process, bucket, min(begins) AS begins, max(ends) AS ends,
        sum(ns) AS held,
        coalesce(sum(ns) FILTER (measure = 'traced'), 0) AS traced,
        coalesce(sum(ns) FILTER (measure = 'sampled'), 0) AS sampled,
        max(ends) FILTER (measure = 'sampled') AS sampled_until
    FROM states GROUP BY ALL
), reach AS (
    SELECT recording, process, bucket,
        max(max(ends)) OVER (PARTITION BY recording, process) AS estimated_until
    FROM sums WHERE measure = 'window' OR measure = 'gpu-time' AND estimated
    GROUP BY recording, process, bucket
)
SELECT recording, host, process, bucket, begins, ends, held,
    CASE WHEN estimated_until IS NULL THEN 0
        ELSE greatest(0, sampled - greatest(0, sampled_until - estimated_until)) END AS estimated,
    greatest(0, least(traced + estimated, held - greatest(0, ends - horizon))) AS observed,
    held - traced - estimated AS hidden
FROM spent JOIN horizons USING (recording) LEFT JOIN reach USING (recording, process, bucket);

-- Two recordings that trace one process at once store the same work. The one that saw more counts.
CREATE TABLE duplicates AS
SELECT recording, process, bucket FROM claims
WINDOW rivals AS (PARTITION BY process, bucket)
QUALIFY sum(observed) OVER rivals > max(ends) OVER rivals - min(begins) OVER rivals + 2_000_000
    AND row_number() OVER (rivals ORDER BY observed DESC, recording) > 1;
CREATE VIEW own_work AS FROM work ANTI JOIN duplicates USING (recording, process, bucket);

-- A loss is counted some time after the work that it stands for.
CREATE TABLE lossy AS
SELECT recording, process,
    unnest(generate_series(bucket_of(begins - getvariable('lookahead')), bucket_of(ends))) AS bucket
FROM sums WHERE measure = 'lost';

CREATE TABLE lives AS
SELECT host, process, bucket, min(begins) AS begins, max(ends) AS ends,
    least(sum(held), max(ends) - min(begins)) AS held, sum(observed) AS observed,
    sum(hidden) > 0 AS is_hidden,
    bool_or((recording, process, bucket) IN (SELECT (recording, process, bucket) FROM lossy)
        OR (recording, bucket) IN (SELECT (recording, bucket) FROM lossy WHERE process IS NULL)
    ) AS is_lossy
FROM claims ANTI JOIN duplicates USING (recording, process, bucket)
GROUP BY host, process, bucket;

-- Processes that NVML saw on a GPU, and the recording did not follow.
CREATE TABLE strangers AS
SELECT recording, gpu, bucket, max(most) AS others FROM sums WHERE measure = 'strangers' GROUP BY ALL;

-- A process has the GPUs that it worked on, or else those on which NVML listed it.
CREATE TABLE worked_on AS SELECT DISTINCT process, gpu FROM sums WHERE measure = 'gpu-time';
CREATE TABLE listed AS SELECT DISTINCT recording, host, process, gpu FROM sums WHERE measure = 'listed';
CREATE TABLE gpus AS
FROM worked_on UNION SELECT process, gpu FROM listed ANTI JOIN worked_on USING (process);

CREATE TABLE uses AS
SELECT host, process, gpu, bucket, begins, ends, coalesce(held, 0) AS held,
    coalesce(observed, 0) AS observed, is_hidden, is_lossy, coalesce(ns, 0) AS gpu_time,
    coalesce(estimated, false) AS estimated
FROM (FROM lives JOIN gpus USING (process))
FULL JOIN (
    SELECT process, gpu, bucket, greatest(0, sum(if(measure = 'overlap', -ns, ns))) AS ns,
        bool_or(estimated) AS estimated
    FROM own_work WHERE measure IN ('gpu-time', 'overlap') GROUP BY ALL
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
        OR process IN (SELECT process FROM work WHERE measure = 'launches'))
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
-- it. So a bucket's idle time is spread evenly over the rest of the program's time, and a line gets
-- the part for its CPU time. A wait that spins has CPU time too, so waits count as negative.
CREATE MACRO while_alive(ns, begins, ends, born, died) AS
    -- What ran before the process began to use the GPU, such as its imports, idled no GPU.
    ns * share(greatest(0, least(ends, died) - greatest(begins, born)), least(ends - begins, died - born));
CREATE TABLE rates AS
WITH calls AS (
    SELECT process, bucket, measure, lives.begins AS born, lives.ends AS died,
        while_alive(ns, own_work.begins, own_work.ends, born, died) AS alive_ns
    FROM own_work JOIN lives USING (process, bucket) WHERE measure IN ('cpu-time', 'sync-wait')
), host_time AS (
    SELECT process, bucket, born, died, coalesce(sum(alive_ns) FILTER (measure = 'cpu-time'), 0) AS cpu,
        coalesce(sum(alive_ns) FILTER (measure = 'sync-wait'), 0) AS waited
    FROM calls GROUP BY ALL
)
SELECT process, bucket, false AS is_gpu_time, gpu AS idle_gpu, born, died,
    wasted / greatest(greatest(observed, cpu) - waited, wasted) AS rate
FROM balance JOIN host_time USING (process, bucket) WHERE wasted > 0;

COPY (
    SELECT process, CASE WHEN is_gpu_time THEN gpu ELSE idle_gpu END AS gpu,
        source_function AS function, source_file AS file, source_line AS line,
        CASE WHEN source_function IS NULL THEN stack_id END AS stack,
        sum(CASE WHEN is_gpu_time THEN value ELSE 0 END::DOUBLE) AS used,
        coalesce(sum(while_alive(value * rate, begins, ends, born, died)
            * CASE measure WHEN 'cpu-time' THEN 1 ELSE -1 END), 0) AS wasted,
        bool_or(estimated AND is_gpu_time) AS estimated
    FROM (
        SELECT *, measure = 'gpu-time' AS is_gpu_time FROM rollups
        WHERE measure IN ('gpu-time', 'cpu-time', 'sync-wait')
    ) ANTI JOIN duplicates USING (recording, process, bucket)
    LEFT JOIN rates USING (process, bucket, is_gpu_time)
    WHERE is_gpu_time OR rate IS NOT NULL
    GROUP BY 1, 2, 3, 4, 5, 6
) TO 'places.json';
