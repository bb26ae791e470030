<?php
// PHP's PDO, as a worker that keeps its connection until that fails.

function now(): int
{
    return (int) (microtime(true) * 1000);
}

for ($round = 0; ; $round++, usleep(getenv("PAUSE_MS") * 500)) {
    $began = now();
    try {
        $pdo ??= new PDO(sprintf("mysql:host=%s;port=%s;dbname=app", getenv("HOST"), getenv("PORT")), getenv("USER"), getenv("PASSWORD"));
        if (getenv("ROLE") == "read") {
            ($select = $pdo->prepare(getenv("SELECT")))->execute([getenv("RUN")]);
            $number = (int) $select->fetchColumn();
        } else {
            $round % 2 && $pdo->beginTransaction();
            $pdo->prepare(getenv("INSERT"))->execute([getenv("RUN"), $number = $began * 10]);
            $round % 2 && $pdo->commit();
        }
        printf("ok %d %d %d\n", $began, now(), $number);
    } catch (PDOException $error) {
        printf("error PDOException %s\n", $error->getMessage());
        $pdo = $select = null;
    }
}
