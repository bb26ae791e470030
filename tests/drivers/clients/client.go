// Go's database/sql, over go-sql-driver/mysql.
package main

import (
	"database/sql"
	"fmt"
	"os"
	"time"

	_ "github.com/go-sql-driver/mysql"
)

func write(pool *sql.DB, number int64) error {
	if number%2 == 0 {
		_, err := pool.Exec(os.Getenv("INSERT"), os.Getenv("RUN"), number)
		return err
	}
	transaction, err := pool.Begin()
	if err != nil {
		return err
	}
	defer transaction.Rollback()
	if _, err = transaction.Exec(os.Getenv("INSERT"), os.Getenv("RUN"), number); err != nil {
		return err
	}
	return transaction.Commit()
}

func work(pool *sql.DB, thread int64) {
	pause, _ := time.ParseDuration(os.Getenv("PAUSE_MS") + "ms")
	for ; ; time.Sleep(pause) {
		var err error
		began, number := time.Now().UnixMilli(), int64(0)
		if os.Getenv("ROLE") == "read" {
			err = pool.QueryRow(os.Getenv("SELECT"), os.Getenv("RUN")).Scan(&number)
		} else {
			number = began*10 + thread
			err = write(pool, number)
		}
		if err == nil || err == sql.ErrNoRows {
			fmt.Println("ok", began, time.Now().UnixMilli(), number)
		} else {
			fmt.Println("error", err)
		}
	}
}

func main() {
	pool, err := sql.Open("mysql", os.ExpandEnv("$USER:$PASSWORD@tcp($HOST:$PORT)/app"))
	if err != nil {
		panic(err)
	}
	go work(pool, 0)
	work(pool, 1)
}
