CREATE TABLE products (sku text PRIMARY KEY, cents integer NOT NULL);
CREATE TABLE orders (
    id bigserial PRIMARY KEY,
    customer text NOT NULL,
    sku text NOT NULL REFERENCES products,
    quantity integer NOT NULL,
    cents integer NOT NULL
);
INSERT INTO products VALUES ('tea', 450), ('kettle', 3200), ('cup', 800);
