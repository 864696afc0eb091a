<annotation><size><width>32</width><height>32</height></size><object><name>red</name><bndbox><xmin>14</xmin><ymin>15</ymin><xmax>26</xmax><ymax>28</ymax></bndbox></object></annotation>
